# Emulated. MXFP8 as Transformer Engine trains it: the scale is rounded up, so that no value is clipped.
defaults:
  - /recipe_schema
  - _self_

name: mxfp8
elements: e4m3
block: 32
scale: ceil
rounding: nearest
