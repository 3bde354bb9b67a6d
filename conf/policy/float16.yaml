# Computes in float16 and keeps the weights in float16 too.
defaults:
  - /policy_schema
  - _self_

name: float16
loss_scale: auto # auto (what compile chose), dynamic, none or a number
keep_float32: [] # layer paths, globs or class names, input and loss
