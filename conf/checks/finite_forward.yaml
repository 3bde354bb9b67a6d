# This smoke check fails a forward pass that is not finite.
finite_forward:
  _target_: mpexp.checks.FiniteForward
  # With true, so does a mask, or a value that is not finite in float32 either.
  strict: false
