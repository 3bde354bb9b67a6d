# Weights that change without being trained, such as averages, counters and offsets.
state_drift:
  _target_: mpexp.checks.StateDrift
  # Of the weight's change: two correct bits. An update that is this far off warns, and fails if the end is too.
  share: 0.25
