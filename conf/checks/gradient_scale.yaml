# The first gradient at the optimizer, unscaled, against float32's.
gradient_scale:
  _target_: mpexp.checks.GradientScale
  # Rounding changes a deep network's gradient by up to about its own size. A scaling mistake is 2^15.
  factor: 16.0
