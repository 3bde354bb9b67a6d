# Each epoch's logs as a table in the job's folder.
history:
  _target_: keras.callbacks.CSVLogger
  filename: ${hydra:runtime.output_dir}/history.csv
