# Compares a few steps of your own train_step, from the same weights.
step_error:
  _target_: mpexp.checks.StepError
  # It warns at this many roundoffs in the loss.
  limit: 16.0
  # It fails at this many.
  fail_limit: 32.0
  # A gradient or an update fails at this relative error.
  gross: 0.5
