# Smoke check 6: the forward pass is finite.
finite_forward:
  _target_: mpexp.checks.FiniteForward
