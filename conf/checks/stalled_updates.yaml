# The share of float32's last update that vanishes when added to a half-precision weight.
stalled_updates:
  _target_: mpexp.checks.StalledUpdates
  # Most of the update. Warns, and fails if the loss suffers too.
  share: 0.5
  # null is loss_curve's margin.
  margin: null
