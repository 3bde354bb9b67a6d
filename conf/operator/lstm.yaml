# Keras's LSTM, from a drawn state, at every step.
defaults:
  - /lstm_operator_schema
  - _self_

_target_: mpexp.calibration.operators.recurrent.Lstm
shape: [2, 5, 8] # batch, steps, features
units: 8
inputs:
  x: [normal, 0, 1]
  state: [uniform, -1, 1]
  kernel: [uniform, -0.25, 0.25]
  recurrent_kernel: [uniform, -0.25, 0.25]
  bias: [uniform, -0.25, 0.25]
  cell: [uniform, -1, 1]
