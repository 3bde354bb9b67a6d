# The reference itself: nothing is trained twice.
defaults:
  - /policy_schema
  - _self_

name: float32
loss_scale: auto # auto (what compile chose), dynamic, none or a number
keep_float32: [] # layer paths, globs or class names, input and loss
