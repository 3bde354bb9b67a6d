# A few skipped steps are routine. This fails when the scale collapses and the skipping goes on.
skipped_steps:
  _target_: mpexp.checks.SkippedSteps
  # Under 1, scaling shrinks the gradients that it is there to lift.
  least_scale: 1.0
