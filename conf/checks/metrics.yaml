# Compares each metric of evaluate, with the same weights on both sides.
metrics:
  _target_: mpexp.checks.Metrics
  # It fails at this share of float32's value, if that is twice what a jitter does.
  limit: 0.02
