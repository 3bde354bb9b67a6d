# Seeded synthetic feature vectors. The data has its own seed, so every seed of a sweep sees the same rows.
defaults:
  - /vectors_schema
  - _self_

_target_: mpexp.data.synthetic.vectors
seed: 0
rows: 1024
features: 20
classes: 4
