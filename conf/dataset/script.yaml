# The data that the script of model=script gives to its call.
defaults:
  - /fixed_schema
  - _self_

_target_: mpexp.script.arguments.dataset_of
