# Measures the share of an update that vanishes when it is added to a half-precision weight.
stalled_updates:
  _target_: mpexp.checks.StalledUpdates
  # It warns at this share, and fails if the loss suffers too.
  share: 0.5
  # null takes loss_curve's margin.
  margin: null
