"""The config: its models, strict YAML and overrides. No torch."""
