# Seeded synthetic sequences.
defaults:
  - /sequences_schema
  - _self_

_target_: mpexp.data.synthetic.sequences
seed: 0
rows: 1024
length: 16
features: 4
classes: 4
