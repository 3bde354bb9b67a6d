# keras.ops.abs.
defaults:
  - /abs_operator_schema
  - _self_

_target_: mpexp.calibration.operators.elementwise.Abs
shape: [16, 32]
inputs:
  x: [normal, 0, 1]
