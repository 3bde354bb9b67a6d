# Emulated. torchao's rowwise recipe: one scale for each row that a product sums over.
defaults:
  - /recipe_schema
  - _self_

name: float8_rowwise
elements: e4m3
block: axis
scale: ceil
rounding: nearest
