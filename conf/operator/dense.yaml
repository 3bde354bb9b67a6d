# Keras's Dense, without an activation.
defaults:
  - /dense_operator_schema
  - _self_

_target_: mpexp.calibration.operators.linear.Dense
shape: [16, 32]
units: 16
inputs:
  x: [normal, 0, 1]
  kernel: [uniform, -0.25, 0.25]
  bias: [uniform, -0.25, 0.25]
