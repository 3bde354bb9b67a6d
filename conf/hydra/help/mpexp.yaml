app_name: mpexp
header: Does a Keras model train safely in half precision, which layer is at fault, and what is the smallest fix?
footer: |
  Exit status: 0 passed, 3 ran and failed, 1 could not run.
  --cfg job prints the whole configuration, and --hydra-help lists Hydra's own flags.
template: |
  ${hydra.help.header}

    mpexp train.py repair=true -- --its-own arguments
    mpexp policy=mixed_bfloat16
    mpexp model=custom model.source=net.py:build dataset=custom dataset.source=net.py:data repair=true
    mpexp -m policy=float32,mixed_float16,mixed_bfloat16 seed=0,1,2
    mpexp task=train policy=mixed_bfloat16 optimizer=adamw schedule=cosine
    mpexp task=diagnose model=custom model.source=net.py:build incident=incidents/step-307
    mpexp task=compare
    mpexp task=calibrate operator=gru policy=float32 trials=3000

  Choose with group=option:

  $APP_CONFIG_GROUPS
  Change any value with key=value:

  $CONFIG
  What the keys mean (-m marks a task that reads the key only in a sweep):

  ${mpexp.keys:}

  ${hydra.help.footer}
