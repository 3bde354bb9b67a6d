# Warns when float32 itself did not learn, since matching it then shows little.
baseline_learns:
  _target_: mpexp.checks.BaselineLearns
  # A fifth of loss_curve's margin: after a smaller fall, not learning at all would pass.
  least_drop: 0.05
