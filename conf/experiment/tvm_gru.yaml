# @package _global_
# Apache TVM's GRU test. Its tolerance and its saturating inputs hid the planted bug reset_without_sigmoid.
# For mpexp's inputs and tolerance: task=calibrate operator=gru operator.reset_after=false policy=float32
defaults:
  - override /operator: gru
  - override /policy: float32

task: calibrate
rtol: 1e-2
atol: 1e-2
operator:
  shape: [8, 4, 16]
  units: 32
  reset_after: false
  gradients: false
  inputs:
    x: [uniform, 0, 1]
    state: [uniform, 0, 0]
    kernel: [uniform, 0, 1]
    recurrent_kernel: [uniform, 0, 1]
    bias: [uniform, 0, 1]
