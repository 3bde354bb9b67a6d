# Fails if a loss or a trained weight is not finite.
finite_loss:
  _target_: mpexp.checks.FiniteLoss
