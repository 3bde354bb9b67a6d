# Compares the size of the first unscaled gradient with float32's.
gradient_scale:
  _target_: mpexp.checks.GradientScale
  # It fails at this factor either way. Rounding explains about 2, and a scaling mistake is 32,768.
  factor: 16.0
