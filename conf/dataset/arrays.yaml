# Your own arrays, in an .npz file.
defaults:
  - /arrays_schema
  - _self_

_target_: mpexp.data.arrays.arrays
path: ???
validation_share: 0.2 # held out when the file has no validation arrays
max_bytes: 8_000_000_000 # larger arrays are refused from the file's header
