# For serving, with task=scan. Keras's quantize rounds the weights of dense and embedding layers, and at each call a dense layer's inputs.
defaults:
  - /policy_schema
  - _self_

name: int8
loss_scale: auto
keep_float32: [] # the layers that are not quantized: paths, globs or class names
