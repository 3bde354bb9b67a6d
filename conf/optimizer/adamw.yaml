# Any other argument of the Keras class can be added. A custom model that comes compiled keeps its own optimizer.
defaults:
  - /adam_schema
  - _self_

_target_: keras.optimizers.AdamW
learning_rate: 0.001
epsilon: 1.0e-7
weight_decay: 0.004
