# Dense layers under a float32 head.
defaults:
  - /mlp_schema
  - _self_
  - override /dataset: vectors

_target_: mpexp.models.mlp.mlp
hidden: [64, 32]
initializer: glorot_uniform
l2: 0.0
initial_weights: null # the import path of a function that returns them
