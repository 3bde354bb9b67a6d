# Stops when the metric has not improved for some epochs, and goes back to the best weights.
early_stopping:
  _target_: keras.callbacks.EarlyStopping
  monitor: val_loss
  mode: auto
  patience: 3
  min_delta: 0.0
  restore_best_weights: true
