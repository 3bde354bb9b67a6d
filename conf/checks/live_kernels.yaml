# Smoke check 5: after one step, every trainable kernel has a gradient.
live_kernels:
  _target_: mpexp.checks.LiveKernels
  # The classic limit.
  least_norm: 1.0e-8
  # Fail even on a dead kernel that float32 shares.
  strict: false
