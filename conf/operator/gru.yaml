# Keras's GRU, from a drawn state, at every step.
defaults:
  - /gru_operator_schema
  - _self_

_target_: mpexp.calibration.operators.recurrent.Gru
shape: [2, 5, 8] # batch, steps, features
units: 8
reset_after: true # ONNX's linear_before_reset
inputs:
  x: [normal, 0, 1]
  state: [uniform, -1, 1]
  kernel: [uniform, -0.25, 0.25]
  recurrent_kernel: [uniform, -0.25, 0.25]
  bias: [uniform, -0.25, 0.25]
