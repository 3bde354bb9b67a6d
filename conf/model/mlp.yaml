# @package _global_
# Dense layers under a float32 head.
defaults:
  - /mlp_schema@model
  - _self_
  - override /dataset: vectors

model:
  _target_: mpexp.models.mlp.mlp
  hidden: [64, 32]
