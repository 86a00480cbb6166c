"""What msprobe's users call, and the files that they read. Its config keys are in `monitor.config.msprobe`."""
