# Keras's Softmax, over the last axis.
defaults:
  - /softmax_operator_schema
  - _self_

_target_: mpexp.calibration.operators.elementwise.Softmax
shape: [16, 32]
inputs:
  x: [normal, 0, 1]
