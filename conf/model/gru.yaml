# @package _global_
# One GRU layer under a float32 head.
defaults:
  - /recurrent_schema@model
  - _self_
  - override /dataset: sequences

model:
  _target_: mpexp.models.recurrent.gru
  units: 32
