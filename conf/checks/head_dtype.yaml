# This smoke check warns of probabilities in half precision.
head_dtype:
  _target_: mpexp.checks.HeadDtype
  # With true, any output in half precision fails.
  strict: false
