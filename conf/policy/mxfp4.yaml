# Emulated. MXFP4 of the OCP Microscaling Formats 1.0: the scale is rounded down, which clips the largest values.
defaults:
  - /recipe_schema
  - _self_

name: mxfp4
elements: e2m1
block: 32
scale: floor
rounding: nearest
