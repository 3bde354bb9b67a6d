# Keras's Conv2D, without an activation.
defaults:
  - /conv_operator_schema
  - _self_

_target_: mpexp.calibration.operators.linear.Conv
shape: [2, 8, 8, 4] # batch, height, width, channels
size: 3 # of the square window
strides: 1
padding: same # or valid
filters: 8
inputs:
  x: [normal, 0, 1]
  kernel: [uniform, -0.25, 0.25]
  bias: [uniform, -0.25, 0.25]
