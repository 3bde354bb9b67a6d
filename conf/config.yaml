defaults:
  - root_schema
  - _self_
  # dataset comes first, so that a model's file can pick the one that suits it.
  - dataset: vectors
  - model: spconv
  - policy: mixed_float16
  - optimizer: adam
  - schedule: constant
  - callbacks: none
  - checks: standard
  - operator: null
  - override hydra/help: mpexp
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

task: audit # or scan (no training), train (keeps the model), diagnose (an incident), compare or calibrate
seed: 0
device: auto # auto, gpu or cpu
backend: ${oc.env:KERAS_BACKEND,tensorflow} # tensorflow, jax or torch
repair: false # after a failure, search for the layers to keep in float32
memory: false # on TensorFlow, add XLA's analysis of the step's memory, which compiles it once more
resume: false # go on with the sweep in hydra.sweep.dir, or the training in hydra.run.dir

train:
  epochs: 8
  batch_size: 32
  steps_per_epoch: null # the batches to take from the data; an endless source needs it
  execution: auto # auto (XLA wherever the model compiles, else graph), xla, graph or eager
  metrics: [] # added to the model's own: Keras names, or objects with a _target_
  shuffle: true # task=train: a new order of the rows in each epoch
  distribute: false # task=train: share each batch between all the local devices

# task=train
checkpoint:
  seconds: 60 # the most time between two checkpoints
  exact: true # on resuming, read past all earlier batches, so that the data comes as if the run had not stopped
monitor:
  headroom: true # follow each layer's largest magnitude, and warn before it overflows
  per_layer: false # log each layer's headroom and underflow, and not only the worst
  incidents: true # save the step that goes wrong, and end a failed run with its diagnosis
  scan: true # end with a scan of the trained weights, on a sample of the training and the validation rows

# task=diagnose
incident: null # the folder that a monitor saved

tracking:
  uri: null # null is MLFLOW_TRACKING_URI, or else ./mlflow.db
  experiment: null # null is MLFLOW_EXPERIMENT_NAME, or else mpexp

# How a sweep and task=compare judge a policy over seeds.
margin: 0.05 # a loss up to 5% above float32's is acceptable
strict: false # whether an inconclusive verdict exits 3
rank:
  metric: null # null is the first that every run has of val_accuracy, val_loss and the training loss
  mode: auto # min or max; auto asks Keras, and then goes by the name
compare:
  sweeps: [] # the ids of the sweeps to summarise; empty for the whole experiment
  task: null # audit, train or scan; null is the first of these that has runs

# task=calibrate
trials: 3000 # that validate the tolerance; a third as many others set it
rtol: null # with atol and etol, a tolerance of yours to judge
atol: null
etol: null # the share of elements that may be outside rtol and atol
replay: null # the seed of one trial to run again, with its arrays saved

hydra:
  # mpexp writes .hydra/ itself: without secrets, and only once the job owns its folder.
  output_subdir: null
  job:
    name: mpexp
    config:
      override_dirname:
        exclude_keys: [resume]
  # The microseconds keep apart commands that start in the same second.
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
