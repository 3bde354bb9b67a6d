defaults:
  - root_schema
  - _self_
  # dataset comes first, so that a model's file can pick the one that suits it.
  - dataset: vectors
  - model: spconv
  - policy: mixed_float16
  - optimizer: adam
  - checks: standard
  - operator: null
  - override hydra/help: mpexp
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

task: audit # or scan (no training), compare (summarises stored runs) or calibrate (an operator's tolerance)
seed: 0
device: auto # auto, gpu or cpu
backend: ${oc.env:KERAS_BACKEND,tensorflow} # tensorflow or jax
repair: false # after a failure, search for the layers to keep in float32

train:
  epochs: 8
  batch_size: 32
  steps_per_epoch: null # the batches to take from the data; an endless source needs it
  execution: auto # auto (XLA wherever the model compiles, else graph), xla, graph or eager

tracking:
  uri: null # null is MLFLOW_TRACKING_URI, or else ./mlflow.db
  experiment: mpexp

# How a sweep and task=compare judge a policy over seeds.
margin: 0.05 # a loss up to 5% above float32's is acceptable
strict: false # whether an inconclusive verdict exits 3
compare:
  sweeps: [] # the ids of the sweeps to summarise; empty for every audit in the experiment

# task=calibrate
trials: 3000 # that validate the tolerance; a third as many others set it
rtol: null # with atol and etol, a tolerance of yours to judge
atol: null
etol: null # the share of elements that may be outside rtol and atol
replay: null # the seed of one trial to run again, with its arrays saved

hydra:
  job:
    name: mpexp
  # The microseconds keep apart commands that start in the same second.
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
