# keras.ops.relu.
defaults:
  - /relu_operator_schema
  - _self_

_target_: mpexp.calibration.operators.elementwise.Relu
shape: [16, 32]
inputs:
  x: [normal, 0, 1]
