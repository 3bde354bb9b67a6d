# Your own images: in one folder, or in a folder for each class. Pixels run from 0 to 255.
defaults:
  - /folder_schema
  - _self_

_target_: mpexp.data.files.folder
path: ???
size: 224 # each image is cropped to a square, and scaled to this many pixels a side
batch_size: ${train.batch_size}
