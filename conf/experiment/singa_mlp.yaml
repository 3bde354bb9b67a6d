# @package _global_
# Apache SINGA's MNIST MLP. Its "fp16" is policy=float16. Set dataset.path to use a local mnist.npz.
defaults:
  - override /model: singa_mlp
  - override /optimizer: sgd

optimizer:
  learning_rate: 0.005
  momentum: 0.9
  # SINGA adds 1e-5 of each weight to its gradient, where momentum makes it ten times that. Keras decays directly.
  weight_decay: 1.0e-4
train:
  epochs: 2
  batch_size: 64
