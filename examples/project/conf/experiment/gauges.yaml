# @package _global_
defaults:
  - override /model: custom
  - override /policy: mixed_bfloat16
  - override /optimizer: adamw
  - override /schedule: cosine
  - override /callbacks: [early_stopping, history]

model:
  source: gauges.py:build
  loss: sparse_categorical_crossentropy
  args:
    gauges: ${dataset.args.gauges}
    width: 32
    depth: 2
dataset:
  source: gauges.py:data
  args:
    gauges: 12
    rows: 2560
optimizer:
  learning_rate: 0.01
  global_clipnorm: 1.0
train:
  epochs: 12
  metrics: [accuracy]
