# A model's own train_step, for a few steps from the same weights on both sides. The limits are layer_error's.
step_error:
  _target_: mpexp.checks.StepError
  # Roundoffs in the loss. Warns, as does the root of this many in a gradient or an update.
  limit: 16.0
  # Roundoffs in the loss. Fails.
  fail_limit: 32.0
  # The relative error at which a gradient or an update fails.
  gross: 0.5
