# Warns if float32 itself did not learn, since matching it then shows little.
baseline_learns:
  _target_: mpexp.checks.BaselineLearns
  # Its loss must fall by this share.
  least_drop: 0.05
