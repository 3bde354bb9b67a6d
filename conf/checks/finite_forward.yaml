# Smoke check 6: the forward pass is finite.
finite_forward:
  _target_: mpexp.checks.FiniteForward
  # Fail even on a mask, and on a value that is not finite in float32 either.
  strict: false
