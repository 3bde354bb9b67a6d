# @package _global_
# SINGA's 2-3-2 network, from its published first weights. +experiment=singa_toy adds the published training settings.
defaults:
  - /fixed_schema@model
  - _self_
  - override /dataset: singa_toy

model:
  _target_: mpexp.models.singa.toy
