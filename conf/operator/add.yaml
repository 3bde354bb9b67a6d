# Keras's Add.
defaults:
  - /add_operator_schema
  - _self_

_target_: mpexp.calibration.operators.elementwise.Add
shape: [16, 32]
inputs:
  x: [normal, 0, 1]
  y: [normal, 0, 1]
