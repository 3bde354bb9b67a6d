# Computes in float16 and keeps the weights in float32.
defaults:
  - /policy_schema
  - _self_

name: mixed_float16
loss_scale: auto # auto (what compile chose), dynamic, none or a number
keep_float32: [] # layer paths, globs or class names, input and loss
