# mixed_bfloat16, with the products of Dense and EinsumDense in float8.
defaults:
  - /policy_schema
  - _self_

name: float8
loss_scale: auto # auto (what compile chose), dynamic, none or a number
keep_float32: [] # layer paths, globs or class names, input and loss
keep_bfloat16: [] # the layers that are not quantized, named in the same way
