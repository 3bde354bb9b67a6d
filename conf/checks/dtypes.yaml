# Fails if no layer computes in the policy's dtype, because then nothing was audited.
dtypes:
  _target_: mpexp.checks.Dtypes
