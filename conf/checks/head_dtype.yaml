# Smoke check 4: the outputs stay float32.
head_dtype:
  _target_: mpexp.checks.HeadDtype
  # Fail on any half-precision output, instead of warning of one that holds probabilities.
  strict: false
