"""The `args` of a target, which reach the user's code as they were written."""

import json
from typing import Annotated, Any

import yaml
from pydantic import BeforeValidator, SerializerFunctionWrapHandler, WrapSerializer

_AS_YAML = "$yaml"


def _pack(arguments: dict[str, Any], handler: SerializerFunctionWrapHandler) -> Any:
    """JSON would turn the keys of `{0: cat}` into text, and `.inf` into null. Those travel as YAML."""
    try:
        if json.loads(json.dumps(arguments, allow_nan=False)) == arguments:
            return arguments
    except TypeError:
        return handler(arguments)
    except ValueError:
        pass
    return {_AS_YAML: yaml.safe_dump(arguments, default_flow_style=True, sort_keys=False)}


def _unpack(given: Any) -> Any:
    return yaml.safe_load(given[_AS_YAML]) if isinstance(given, dict) and list(given) == [_AS_YAML] else given


Arguments = Annotated[dict[str, Any], BeforeValidator(_unpack), WrapSerializer(_pack, when_used="json")]
