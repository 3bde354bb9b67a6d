# Measures the share of the multiply-adds that run in the policy's dtype.
policy_reach:
  _target_: mpexp.checks.PolicyReach
  # It warns under this share.
  least_share: 0.5
