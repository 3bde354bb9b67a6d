# Seeded synthetic images.
defaults:
  - /images_schema
  - _self_

_target_: mpexp.data.synthetic.images
seed: 0
rows: 1024
size: 16
classes: 4
