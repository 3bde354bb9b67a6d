# The loss is finite at every step and in inference mode, and so are the trained weights.
finite_loss:
  _target_: mpexp.checks.FiniteLoss
