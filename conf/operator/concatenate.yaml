# Keras's Concatenate, along the last axis.
defaults:
  - /concatenate_operator_schema
  - _self_

_target_: mpexp.calibration.operators.elementwise.Concatenate
shape: [16, 32]
inputs:
  x: [normal, 0, 1]
  y: [normal, 0, 1]
