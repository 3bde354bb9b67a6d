# Any other argument of the Keras class can be added. A custom model that comes compiled keeps its own optimizer.
defaults:
  - /sgd_schema
  - _self_

_target_: keras.optimizers.SGD
learning_rate: 0.01
momentum: 0.0
weight_decay: null
