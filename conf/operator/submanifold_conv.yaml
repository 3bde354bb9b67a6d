# mpexp's SubmanifoldSpConv3DLayer, with a 3 x 3 x 3 window.
defaults:
  - /submanifold_conv_operator_schema
  - _self_

_target_: mpexp.calibration.operators.sparse.SubmanifoldConv
cells: 48 # active cells, drawn anew in each trial
side: 6 # of the cube that they are drawn from
channels: 4
filters: 4
inputs:
  x: [normal, 0, 1]
  kernel: [uniform, -0.25, 0.25]
