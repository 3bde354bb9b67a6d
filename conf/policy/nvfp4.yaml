# Emulated. NVFP4 as Transformer Engine trains it.
defaults:
  - /recipe_schema
  - _self_

name: nvfp4
elements: e2m1
block: 16
scale: e4m3
rounding: nearest
weights:
  square: true # the forward and the backward product see the same kernel
gradients:
  rounding: stochastic # small gradients then survive on average
hadamard: 16 # spreads an outlying row over its block
