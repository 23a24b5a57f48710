"""Python objects in a config, as the names by which a worker, which is another process, can import them."""

import functools
import inspect
import os
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mpt.errors import InputError

_ADVICE = (
    "Workers are separate processes. Define a class or function at the top level of a .py file "
    "(in a notebook, with %%writefile net.py), and give it, or its name as in net.py:Net."
)


def with_targets_for_objects(value: Any, key: tuple[str, ...] = ()) -> Any:
    """Return plain config values, with each class, function or `functools.partial` as a target."""
    place = ".".join(key)
    if isinstance(value, Mapping):
        return {name: with_targets_for_objects(item, (*key, str(name))) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [with_targets_for_objects(item, (*key, str(index))) for index, item in enumerate(value)]
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str) and value.startswith("__main__:"):
        raise InputError(f"{place}: a worker cannot import {value}. {_ADVICE}")
    if value is None or isinstance(value, str | int | float):
        return value
    if "args" in key:
        raise InputError(
            f"{place}: a worker cannot import or receive this {type(value).__name__}. Arguments must be "
            "numbers, text, lists or mappings, so build any other object inside the target."
        )
    if isinstance(value, functools.partial) and not value.args and key[-1] != "target":
        return with_targets_for_objects({"target": value.func, "args": value.keywords}, key)
    return _target_name(value, place)


def _target_name(value: Any, place: str) -> str:
    if not (inspect.isclass(value) or inspect.isroutine(value)):
        raise InputError(f"{place}: a worker cannot import an instance of {type(value).__name__}. {_ADVICE}")
    module: Any = sys.modules.get(getattr(value, "__module__", None) or "")
    name = value.__qualname__
    if getattr(module, short := value.__name__, None) is value:  # as with torch's built-in functions
        name = short
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None)
    file = Path(getattr(module, "__file__", None) or "")
    if module is not None and found == value:
        installed = file.is_relative_to(sysconfig.get_path("stdlib")) or "-packages/" in str(file)
        if file.suffix == ".py" and file.is_file() and not installed:
            return f"{file.absolute()}:{name}"
        if module.__name__ != "__main__" and module.__spec__:
            return f"{module.__name__}:{name}"
    raise InputError(
        f"{place}: a worker cannot import {name}, which is defined in a notebook, in a function or as a "
        f"lambda. {_ADVICE}"
    )
