# Smoke check 4: the outputs stay float32.
head_dtype:
  _target_: mpexp.checks.HeadDtype
  # Fail instead of warning.
  strict: false
