# The loss is finite at every step, and in inference mode.
finite_loss:
  _target_: mpexp.checks.FiniteLoss
