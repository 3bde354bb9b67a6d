# keras.ops.sqrt.
defaults:
  - /sqrt_operator_schema
  - _self_

_target_: mpexp.calibration.operators.elementwise.Sqrt
shape: [16, 32]
inputs:
  x: [uniform, 0.1, 4]
