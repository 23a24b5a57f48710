"""Targets: the user's own callables, named in the config."""

import functools
import hashlib
import importlib
import importlib.util
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from mpt.config.arguments import Arguments
from mpt.config.section import Section, did_you_mean
from mpt.errors import InputError, MptError

TARGET_PATTERN = r"^(.+\.py|[\w.]+):[\w.]+$"


def is_target(value: Any) -> bool:
    return isinstance(value, str) and re.match(TARGET_PATTERN, value) is not None


def _check_form(text: str) -> str:
    if not is_target(text):
        raise ValueError(f"expected file.py:name or package.module:name, got {text!r}")
    return text


TargetName = Annotated[str, AfterValidator(_check_form)]


class Target(Section):
    """A callable of your own, with keyword arguments bound to it."""

    target: TargetName = Field(description="`file.py:name` or `package.module:name`.")
    args: Arguments = Field(default_factory=dict, description="Keyword arguments for it.")

    @classmethod
    def _expand(cls, given: Any) -> Any:
        return {"target": given} if isinstance(given, str) else given


def load_target(target: Target, key: str) -> Callable[..., Any]:
    """Import the callable and bind its arguments. `key` is the config key that messages name."""
    source, _, name = target.target.rpartition(":")
    try:
        found: Any = _import_file(Path(source), key) if source.endswith(".py") else _import_module(source)
    except MptError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}: importing {source} failed\n{_users_traceback(error)}") from error
    for part in name.split("."):
        if not hasattr(found, part):
            public = [other for other in dir(found) if not other.startswith("_")]
            raise InputError(f'{key}: {source} has no "{name}"{did_you_mean(part, public)}')
        found = getattr(found, part)
    if not callable(found):
        raise InputError(
            f'{key}: "{name}" in {source} is of type {type(found).__name__}, which cannot be called; '
            "name a function that returns it"
        )
    return functools.partial(found, **target.args) if target.args else found


def call_target(target: Target, key: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call a target during set-up, where its failure is bad input."""
    function = load_target(target, key)
    try:
        return function(*args, **kwargs)
    except MptError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}: calling {target.target} failed\n{_users_traceback(error)}") from error


def _search_first(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    importlib.invalidate_caches()


def _import_module(name: str) -> ModuleType:
    _search_first(Path.cwd())
    return importlib.import_module(name)


def _import_file(path: Path, key: str) -> ModuleType:
    """Import a file under the name that its neighbours and pickle know it by, where that name is free."""
    if not path.is_file():
        neighbours = [other.name for other in path.parent.glob("*.py")]
        raise InputError(f"{key}: there is no file {path}{did_you_mean(path.name, neighbours)}")
    path = path.absolute()
    root = path.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root = root.parent
    _search_first(Path.cwd())
    _search_first(root)
    if root != path.parent and str(path.parent) not in sys.path:
        # Last, so that a package's own `types.py` or `logging.py` hides nothing.
        sys.path.append(str(path.parent))
    name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    if _leads_to(name, path):
        return importlib.import_module(name)
    return _import_under_own_name(path)


def _leads_to(name: str, path: Path) -> bool:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return False
    return spec is not None and spec.origin is not None and Path(spec.origin).resolve() == path.resolve()


def _import_under_own_name(path: Path) -> ModuleType:
    """For a file such as `random.py`, or the second `data.py` of a run."""
    name = f"mpt_target_{hashlib.sha256(bytes(path.resolve())).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _users_traceback(error: BaseException) -> str:
    """The traceback without the frames of mpt and the import system that lead to the user's code."""
    machinery = (__file__, "<frozen ", str(Path(sysconfig.get_path("stdlib")) / "importlib"))
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(machinery)
    ]
    return "".join([*traceback.format_list(frames), *traceback.format_exception_only(error)]).rstrip()
