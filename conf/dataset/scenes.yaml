# Seeded synthetic LiDAR: terrain, buildings and trees at georeferenced coordinates.
defaults:
  - /scenes_schema
  - _self_

_target_: mpexp.data.clouds.scenes.scenes
seed: 0
batch_size: ${train.batch_size} # patches
count: 16 # scenes to train on
validation_count: 4
size: 24.0 # metres
density: 6.0 # points a square metre
cell_size: 0.75 # metres
patch_cells: 1024 # the most cells in a patch
depths: 3
window: 1 # half-width of the submanifold window
