# The share of a layer's float32 gradient that rounds to zero at the live loss scale.
gradient_underflow:
  _target_: mpexp.checks.GradientUnderflow
  # About 16 bfloat16 roundoffs. Fails if the loss suffers too.
  warn_share: 0.05
  # Most of the gradient, at the first weights, with no dynamic scale to lift it.
  fail_share: 0.5
  # null is loss_curve's margin.
  margin: null
