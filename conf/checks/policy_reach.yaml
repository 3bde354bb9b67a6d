# The share of the multiply-adds that run in the policy's dtype.
policy_reach:
  _target_: mpexp.checks.PolicyReach
  # Under a half, the policy cannot even halve the work. Warns.
  least_share: 0.5
