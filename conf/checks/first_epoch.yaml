# Smoke checks 1 to 3: one epoch ends with a finite loss, in float32 and under the audited policy.
first_epoch:
  _target_: mpexp.checks.FirstEpoch
