"""`mpt schema`."""

import json


def schema() -> None:
    """Print the config's JSON Schema, for completion and checks in an editor."""
    from mpt.config.schema import config_schema

    print(json.dumps(config_schema(), indent=2))
