# Your own arrays, in an .npz file.
defaults:
  - /arrays_schema
  - _self_

_target_: mpexp.data.arrays.arrays
path: ???
features: null # an array's name, or a list to join as columns; null finds a usual name, such as x or x_train
labels: null # the same, such as y or y_train
weights: null # an array of sample weights; null finds sample_weight, if there is one
validation_features: null # null finds the twin of the training array, such as x_val or x_test
validation_labels: null
validation_weights: null
label_type: auto # classes, regression, or auto, which takes integers for classes
validation_share: 0.2 # held out when the file has no validation arrays
max_bytes: 8_000_000_000 # larger arrays are refused from the file's header
