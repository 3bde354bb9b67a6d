# The metrics of the model's own evaluate, with the same weights on both sides.
metrics:
  _target_: mpexp.checks.Metrics
  # A share of float32's value: five bfloat16 roundoffs. It must also be twice what a jitter does to float32's.
  limit: 0.02
