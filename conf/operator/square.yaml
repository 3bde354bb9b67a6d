# keras.ops.square.
defaults:
  - /square_operator_schema
  - _self_

_target_: mpexp.calibration.operators.elementwise.Square
shape: [16, 32]
inputs:
  x: [normal, 0, 1]
