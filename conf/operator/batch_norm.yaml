# Keras's BatchNormalization.
defaults:
  - /batch_norm_operator_schema
  - _self_

_target_: mpexp.calibration.operators.normalization.BatchNorm
shape: [4, 4, 4, 8]
epsilon: 0.001
training: true # false uses the moving statistics
axis: -1 # of the channels
inputs:
  x: [normal, 1, 2]
  gamma: [uniform, 0.5, 1.5]
  beta: [normal, 0, 0.5]
  moving_mean: [normal, 0, 1]
  moving_variance: [uniform, 0.5, 2]
