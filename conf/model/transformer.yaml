# @package _global_
# Transformer encoder blocks under a float32 head.
defaults:
  - /transformer_schema@model
  - _self_
  - override /dataset: sequences

model:
  _target_: mpexp.models.transformer.transformer
  width: 32
  heads: 4
  blocks: 2
  dropout: 0.1
