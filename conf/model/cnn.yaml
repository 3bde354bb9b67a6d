# @package _global_
# Convolutions, each followed by pooling, then dense layers under a float32 head.
defaults:
  - /cnn_schema@model
  - _self_
  - override /dataset: images

model:
  _target_: mpexp.models.cnn.cnn
  filters: [16, 32]
  kernel_size: 3
  hidden: [64]
