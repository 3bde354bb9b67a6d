# The 400 points of SINGA's toy problem.
defaults:
  - /fixed_schema
  - _self_

_target_: mpexp.data.singa.toy
