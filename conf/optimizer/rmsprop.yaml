# Any other argument of the Keras class can be added. A custom model that comes compiled keeps its own optimizer.
defaults:
  - /rmsprop_schema
  - _self_

_target_: keras.optimizers.RMSprop
learning_rate: 0.001
rho: 0.9
momentum: 0.0
epsilon: 1.0e-7
weight_decay: null
