"""The config: its schema, its presets, and reading it from a dict or a file."""

from monitor.config.errors import ConfigError
from monitor.config.loading import ConfigSource, load_config
from monitor.config.schema import Config, ProbeOptions, TargetedOptions

__all__ = ["Config", "ConfigError", "ConfigSource", "ProbeOptions", "TargetedOptions", "load_config"]
