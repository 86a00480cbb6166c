# Frames that are never a call site. The site is the innermost frame that is left.
# The config's `collectives.blacklist` adds regexes to `frames`.

# Python modules, with all below them, wherever they are installed.
modules:
  - torch
  - mindspore
  - monitor.collectives
  - monitor.integrations.mindspore
  - monitor.loop
  - monitor.torch_private
  - monitor.tracing
  - contextlib
  - runpy
  - threading
  - typing_extensions

# Regexes over `path[line] function`.
frames:
  - '[/\\]torchinductor_[^/\\]*[/\\]'
  - '^<eval_with_key>'
  - '^<frozen '
