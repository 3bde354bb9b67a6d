# @package _global_
defaults:
  - override /model: custom
  - override /policy: mixed_bfloat16
  - override /optimizer: adamw
  - override /schedule: cosine

model:
  source: photos.py:build
  loss: sparse_categorical_crossentropy
  args:
    preset: hf://timm/resnet18.a1_in1k # or a folder that holds a preset
    folder: ${dataset.args.folder}
    size: ${dataset.args.size}
    frozen: 0.75
dataset:
  source: photos.py:data
  args:
    folder: ???
    size: 224
    batch_size: ${train.batch_size}
optimizer:
  learning_rate: 3.0e-4
  global_clipnorm: 1.0
train:
  epochs: 5
  batch_size: 16
  metrics: [accuracy]
