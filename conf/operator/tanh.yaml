# keras.ops.tanh.
defaults:
  - /tanh_operator_schema
  - _self_

_target_: mpexp.calibration.operators.elementwise.Tanh
shape: [16, 32]
inputs:
  x: [normal, 0, 1]
