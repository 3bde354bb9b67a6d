# @package _global_
# One LSTM layer under a float32 head.
defaults:
  - /recurrent_schema@model
  - _self_
  - override /dataset: sequences

model:
  _target_: mpexp.models.recurrent.lstm
  units: 32
