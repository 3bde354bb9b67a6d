# Keras's LayerNormalization, over the last axis.
defaults:
  - /layer_norm_operator_schema
  - _self_

_target_: mpexp.calibration.operators.normalization.LayerNorm
shape: [16, 32]
epsilon: 0.001
inputs:
  x: [normal, 1, 2]
  gamma: [uniform, 0.5, 1.5]
  beta: [normal, 0, 0.5]
