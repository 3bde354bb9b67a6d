# optimizer.learning_rate throughout.
defaults:
  - /fixed_schema
  - _self_

_target_: mpexp.training.learning_rates.constant
