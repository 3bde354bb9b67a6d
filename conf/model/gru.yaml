# One GRU layer under a float32 head.
defaults:
  - /recurrent_schema
  - _self_
  - override /dataset: sequences

_target_: mpexp.models.recurrent.gru
units: 32
