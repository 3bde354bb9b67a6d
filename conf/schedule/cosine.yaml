# A straight rise to optimizer.learning_rate, then half a cosine down to the end of the run.
defaults:
  - /cosine_schema
  - _self_

_target_: mpexp.training.learning_rates.cosine
warmup: 0.05 # the share of the steps that rise
floor: 0.0 # the last rate, as a share of the peak
