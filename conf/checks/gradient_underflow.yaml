# Measures the share of a layer's gradient that rounds to zero at the live loss scale.
gradient_underflow:
  _target_: mpexp.checks.GradientUnderflow
  # It warns at this share, and fails if the loss suffers too.
  warn_share: 0.05
  # It fails at this share at the first weights, without a dynamic scale.
  fail_share: 0.5
  # null takes loss_curve's margin.
  margin: null
