# Your own data, from a function.
defaults:
  - /custom_dataset_schema
  - _self_

_target_: mpexp.data.custom.custom
source: ??? # file.py:function or package.module:function
args: {} # the function's arguments, as in +dataset.args.rows=512
