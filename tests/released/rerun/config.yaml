task: audit
seed: 5
device: auto
backend: tensorflow
repair: false
search_seconds: null
model:
  _target_: mpexp.models.mlp.mlp
  hidden:
  - 64
  - 32
dataset:
  _target_: mpexp.data.synthetic.vectors
  seed: 0
  rows: 1024
  classes: 4
  features: 20
policy:
  name: mixed_bfloat16
  loss_scale: auto
  keep_float32: []
  keep_bfloat16: []
optimizer:
  _target_: keras.optimizers.Adam
  learning_rate: 0.001
  weight_decay: null
  epsilon: 1.0e-07
train:
  epochs: 8
  batch_size: 32
  execution: auto
  steps_per_epoch: null
  metrics: []
  shuffle: true
  distribute: false
tracking:
  uri: null
  experiment: null
margin: 0.05
strict: false
compare:
  sweeps: []
  task: null
checks:
  dtypes:
    _target_: mpexp.checks.Dtypes
  layer_error:
    _target_: mpexp.checks.LayerError
    limit: 16.0
    fail_limit: 32.0
    floor_factor: 4.0
    gross: 0.5
  finite_loss:
    _target_: mpexp.checks.FiniteLoss
  skipped_steps:
    _target_: mpexp.checks.SkippedSteps
    least_scale: 1.0
  gradient_scale:
    _target_: mpexp.checks.GradientScale
    factor: 16.0
  gradient_underflow:
    _target_: mpexp.checks.GradientUnderflow
    warn_share: 0.05
    fail_share: 0.5
    margin: null
  stalled_updates:
    _target_: mpexp.checks.StalledUpdates
    share: 0.5
    margin: null
  execution_modes:
    _target_: mpexp.checks.ExecutionModes
    limit: 16.0
    margin: null
    steps: 0
  device_kernels:
    _target_: mpexp.checks.DeviceKernels
  baseline_learns:
    _target_: mpexp.checks.BaselineLearns
    least_drop: 0.05
  first_epoch:
    _target_: mpexp.checks.FirstEpoch
  head_dtype:
    _target_: mpexp.checks.HeadDtype
    strict: false
  live_kernels:
    _target_: mpexp.checks.LiveKernels
    least_norm: 1.0e-08
    strict: false
  finite_forward:
    _target_: mpexp.checks.FiniteForward
    strict: false
  loss_ratio:
    _target_: mpexp.checks.LossRatio
    factor: 5.0
    strict: false
  input_pipeline:
    _target_: mpexp.checks.InputPipeline
  metrics:
    _target_: mpexp.checks.Metrics
    limit: 0.02
  policy_reach:
    _target_: mpexp.checks.PolicyReach
    least_share: 0.5
  predictions:
    _target_: mpexp.checks.Predictions
    limit: 0.125
    gross: 0.5
  state_drift:
    _target_: mpexp.checks.StateDrift
    share: 0.25
  step_error:
    _target_: mpexp.checks.StepError
    limit: 16.0
    fail_limit: 32.0
    gross: 0.5
  step_scaling:
    _target_: mpexp.checks.StepScaling
    limit: 0.01
    skip_limit: 0.5
trials: 3000
rtol: null
atol: null
etol: null
replay: null
operator: null
schedule:
  _target_: mpexp.training.learning_rates.constant
callbacks: {}
resume: false
checkpoint:
  seconds: 60.0
  exact: true
rank:
  metric: null
  mode: auto
monitor:
  headroom: true
  per_layer: false
  incidents: true
  scan: true
incident: null
memory: false
verbose: false
rerun: null
scan:
  method: predict
