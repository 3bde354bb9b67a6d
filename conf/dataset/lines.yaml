# Your own texts: one for each line of a UTF-8 file.
defaults:
  - /lines_schema
  - _self_

_target_: mpexp.data.files.lines
path: ???
