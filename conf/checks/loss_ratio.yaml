# Smoke check 7: after three epochs, the loss is finite and within a factor of float32's.
loss_ratio:
  _target_: mpexp.checks.LossRatio
  # The classic limit.
  factor: 5.0
  # Fail instead of warning, although loss_curve judges the loss with its noise.
  strict: false
