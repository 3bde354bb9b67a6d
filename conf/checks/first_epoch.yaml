# These three smoke checks need a finite loss after one epoch. Only float32 and the audited policy are trained.
first_epoch:
  _target_: mpexp.checks.FirstEpoch
