# @package _global_
# Ground, vegetation and buildings on classified survey tiles. Give dataset.path.
defaults:
  - override /dataset: las
  - override /model: spconv

dataset:
  classes:
    ground: [2]
    vegetation: [3, 4, 5]
    building: [6]
  headings: 3

model:
  momentum: 0.9

train:
  epochs: 8
  batch_size: 4
