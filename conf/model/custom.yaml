# @package _global_
# Your own model, unchanged.
defaults:
  - /custom_model_schema@model
  - _self_
  - override /dataset: custom

model:
  _target_: mpexp.models.custom.custom
  source: ??? # file.py:function, package.module:function, a .keras file, or a keras-hub preset such as hf://...
  loss: null # a Keras name or file.py:function, for a model that is not compiled
  module: null # the file or module that defines a .keras file's custom layers
  task: null # a preset's class in keras_hub.models; null goes by the data
  args: {} # the arguments of the function or of from_preset, as in +model.args.width=64
