# Lowers the learning rate when the metric has not improved for some epochs. It needs schedule=constant.
reduce_on_plateau:
  _target_: keras.callbacks.ReduceLROnPlateau
  monitor: val_loss
  mode: auto
  patience: 2
  min_delta: 1.0e-4
  factor: 0.5
  min_lr: 0.0
