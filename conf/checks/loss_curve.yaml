# Compares the final losses with float32's. Past the margin, both sides train again from jittered weights, and
# it fails if a rank test at 5% agrees.
loss_curve:
  _target_: mpexp.checks.LossCurve
  # Healthy short runs end up to 14% apart. Every check that asks whether the loss suffered uses this margin.
  margin: 0.25
