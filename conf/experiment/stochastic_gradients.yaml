# @package _global_
# Gradients of four bits under one scale. Rounded to nearest, the small ones all become zero, and the training slows.
# Rounded stochastically, they survive on average.
defaults:
  - override /model: mlp
  - override /dataset: images
  - override /policy: mxfp8

policy:
  name: fp4_gradients
  gradients:
    elements: e2m1
    block: axis
    square: true

rank:
  metric: final_loss

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      policy.gradients.rounding: nearest,stochastic
      seed: range(5)
