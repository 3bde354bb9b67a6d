# @package _global_
# Your own model, unchanged.
defaults:
  - /custom_model_schema@model
  - _self_
  - override /dataset: custom

model:
  _target_: mpexp.models.custom.custom
  source: ??? # file.py:function, package.module:function or a .keras file
  loss: null # a Keras name or file.py:function, for a model that is not compiled
  module: null # the file or module that defines a .keras file's custom layers
  args: {} # the function's arguments, as in +model.args.width=64
