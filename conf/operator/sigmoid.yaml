# keras.ops.sigmoid.
defaults:
  - /sigmoid_operator_schema
  - _self_

_target_: mpexp.calibration.operators.elementwise.Sigmoid
shape: [16, 32]
inputs:
  x: [normal, 0, 1]
