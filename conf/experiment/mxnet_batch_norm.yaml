# @package _global_
# Apache MXNet's flaky bfloat16 BatchNorm test. Upstream raised etol to 1e-2.
defaults:
  - override /operator: batch_norm
  - override /policy: mixed_bfloat16

task: calibrate
rtol: 0.1
atol: 0.5
etol: 1e-3
operator:
  # The original's [32, 16, 64, 64] takes 32 times as long. A seed draws the same weights for both.
  shape: [4, 16, 32, 32]
  axis: 1
  training: false
  epsilon: 2e-5
  gradients: false
  round_inputs: false
  inputs:
    x: [uniform, 0, 10]
    gamma: [uniform, 0, 10]
    beta: [uniform, 0, 10]
    moving_mean: [uniform, 0, 10]
    moving_variance: [uniform, 0, 10]
