app_name: mpexp
header: Does a Keras model train safely in low precision, which line is at fault, and what is the smallest fix?
footer: |
  Exit status: 0 passed, 3 ran and failed, 1 could not run.
  --keys explains every key, --cfg job prints their values, and --hydra-help lists Hydra's own flags.
template: |
  ${hydra.help.header}

    mpexp train.py repair=true -- --its-own arguments        audit a script, and write a patch
    mpexp -m train.py policy=mixed_float16,mixed_bfloat16 seed=0,1,2        which policy to use
    mpexp model=custom model.source=net.py:build dataset.source=net.py:data
    mpexp rerun=RUN_ID seed=4                                repeat a run from MLflow

  task=audit       trains briefly beside float32, and names the line at fault (the default)
  task=scan        compares predictions, without training
  task=train       trains, warns before a layer overflows, and keeps the model
  task=diagnose    explains the step at which a training went wrong
  task=compare     summarises stored runs
  task=calibrate   measures a tolerance for one layer's tests

  policy=mixed_float16 (the default), mixed_bfloat16, float8, float16, bfloat16 or float32
  For serving, with task=scan: int8, int4.   Emulated: float8_rowwise, mxfp8, mxfp4, nvfp4

  ${hydra.help.footer}
