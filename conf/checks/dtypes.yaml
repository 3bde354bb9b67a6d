# Fails if no layer computes in the policy's dtype.
dtypes:
  _target_: mpexp.checks.Dtypes
