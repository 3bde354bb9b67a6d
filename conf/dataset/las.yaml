# Classified LAS or LAZ tiles.
defaults:
  - /las_schema
  - _self_

_target_: mpexp.data.clouds.las.las
path: ??? # a file, a folder or a glob
seed: 0
batch_size: ${train.batch_size} # patches
classes: null # names with the codes they merge, as in {ground: [2], vegetation: [3, 4, 5]}; null is a class a code
ignore: [0] # codes that get no class when classes is null
noise: [7, 18] # classifications whose points are dropped, unless classes names them
label: classification # the dimension that holds the codes
unit: auto # auto (from the header), metre, foot or us_survey_foot
holdout: 0.2 # the share held out: the last tiles by name, or a strip of a single tile
headings: 1 # train on each tile at this many rotations
cell_size: 0.5 # metres
patch_cells: 2048 # the most cells in a patch
depths: 3
window: 1 # half-width of the submanifold window
max_points: 100_000_000 # over all tiles and headings
max_extent: 1_000_000 # a tile's cells along one axis
