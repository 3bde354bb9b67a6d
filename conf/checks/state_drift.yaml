# Follows weights that are not trained, such as averages and counters. One that is not finite fails.
state_drift:
  _target_: mpexp.checks.StateDrift
  # An update that is this far off warns, and fails if the final value is too.
  share: 0.25
