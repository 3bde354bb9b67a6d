# This smoke check compares the loss after three epochs with float32's.
loss_ratio:
  _target_: mpexp.checks.LossRatio
  # It warns beyond this factor.
  factor: 5.0
  # With true, it fails instead.
  strict: false
