# optimizer.learning_rate at first, then lower after each milestone.
defaults:
  - /step_schema
  - _self_

_target_: mpexp.training.learning_rates.step
milestones: [0.5, 0.75] # shares of the run's steps
factor: 0.1
