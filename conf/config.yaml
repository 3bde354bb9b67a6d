# Each key and group is declared, with its default, in mpexp/app/config/schema. mpexp --keys describes them.
defaults:
  - root_schema
  - _self_
  - default_options
  - override hydra/help: mpexp
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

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
