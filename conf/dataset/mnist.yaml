# Handwritten digits.
defaults:
  - /mnist_schema
  - _self_

_target_: mpexp.data.mnist.mnist
path: null # a local mnist.npz; null lets Keras download it
rows: null # train on only this many images
augment: false # shuffled rows, random crops and flips
