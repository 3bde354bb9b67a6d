# Fails if the loss scale collapses and the skipping goes on.
skipped_steps:
  _target_: mpexp.checks.SkippedSteps
  # Under this, scaling shrinks the gradients that it is there to lift.
  least_scale: 1.0
