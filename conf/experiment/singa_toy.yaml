# @package _global_
# Apache SINGA's toy problem: 1,001 full-batch steps. Pure bfloat16 stalls on it.
defaults:
  - override /model: singa_toy
  - override /optimizer: sgd

optimizer:
  learning_rate: 0.05
train:
  epochs: 1001
  batch_size: 400
