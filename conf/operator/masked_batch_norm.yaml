# mpexp's MaskedBatchNormalization.
defaults:
  - /masked_batch_norm_operator_schema
  - _self_

_target_: mpexp.calibration.operators.normalization.MaskedBatchNorm
shape: [65, 8] # rows, of which the first is the ground row, and channels
epsilon: 0.001
training: true # false uses the moving statistics
padding: 16 # rows masked at random
inputs:
  x: [normal, 1, 2]
  gamma: [uniform, 0.5, 1.5]
  beta: [normal, 0, 0.5]
  moving_mean: [normal, 0, 1]
  moving_variance: [uniform, 0.5, 2]
