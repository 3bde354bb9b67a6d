# What mpexp --keys prints.
app_name: mpexp
header: ""
footer: ""
template: |
  Choose with group=option:

  $APP_CONFIG_GROUPS
  Change any value with key=value:

  $CONFIG
  What the keys mean (-m marks a task that reads the key only in a sweep):

  ${mpexp.keys:}
