# Transformer encoder blocks under a float32 head.
defaults:
  - /transformer_schema
  - _self_
  - override /dataset: sequences

_target_: mpexp.models.transformer.transformer
width: 32
heads: 4
blocks: 2
dropout: 0.1
