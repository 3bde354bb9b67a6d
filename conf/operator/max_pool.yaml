# Keras's MaxPooling2D.
defaults:
  - /max_pool_operator_schema
  - _self_

_target_: mpexp.calibration.operators.linear.MaxPool
shape: [2, 8, 8, 4] # batch, height, width, channels
size: 3 # of the square window
strides: 2
padding: same # or valid
inputs:
  x: [normal, 0, 1]
