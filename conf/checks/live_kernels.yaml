# This smoke check needs a gradient for every kernel after one step.
live_kernels:
  _target_: mpexp.checks.LiveKernels
  # A smaller norm counts as none.
  least_norm: 1.0e-8
  # With true, it also fails if float32 has none.
  strict: false
