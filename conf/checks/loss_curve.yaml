# The training, inference, validation and float32-rescored losses, against float32's.
# Past the margin, both sides train again from jittered weights, and a one-sided rank test at 5% must agree.
loss_curve:
  _target_: mpexp.checks.LossCurve
  # Healthy pairs of about 100 steps end up to 14% apart. To show a smaller gap, sweep over seeds.
  # Every check that asks whether the loss suffered uses this margin.
  margin: 0.25
