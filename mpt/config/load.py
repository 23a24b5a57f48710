"""From YAML and overrides to a `Config`, and back."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from mpt.config.layers import lay_over
from mpt.config.optimizer import TorchOptions
from mpt.config.overrides import apply_override
from mpt.config.paths import anchored
from mpt.config.problems import explain
from mpt.config.reader import Layer, plain_value, read_file
from mpt.config.root import Config
from mpt.config.secrets import remember_secrets, without_secrets
from mpt.errors import InputError
from mpt.redaction import remember, secrets_in_arguments


def load_config(path: Path | str, overrides: Iterable[str] = ()) -> Config:
    """Read a config file. An InputError lists every problem with its file and line."""
    path = Path(path)
    folder = path.absolute().parent
    defaults = Layer(anchored({"name": path.stem, "workdir": "."}, folder), {(): str(path)})
    return _validate(lay_over(defaults, _read_with_bases(path, ())), overrides, folder)


def read_config_values(path: Path) -> dict[str, Any]:
    """Return what a config file and its bases say, which without its overrides may not be a valid config."""
    return _read_with_bases(path, ()).values


def parse_config(mapping: Mapping[str, Any], folder: Path, overrides: Iterable[str] = ()) -> Config:
    """A config from plain values, as if they were in a file in `folder`."""
    return _validate(Layer(anchored({"workdir": ".", **mapping}, Path(folder))), overrides, Path(folder))


def with_overrides(config: Config, overrides: Iterable[str]) -> Config:
    """A changed copy. Paths in the overrides are relative to `config.workdir`."""
    return _validate(Layer(_plain(config)), overrides, config.workdir)


def dump_config(config: Config) -> str:
    """Return YAML that loads as an equal config wherever the file is put, but for any credentials."""
    plain = _plain(without_secrets(config))
    return yaml.dump(plain, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)


def _read_with_bases(path: Path, children: tuple[Path, ...]) -> Layer:
    layer = read_file(path)
    remember_secrets(layer.values)
    base = layer.values.pop("base", None)
    layer.values = anchored(layer.values, path.parent)
    if base is None:
        return layer
    place = layer.places.get(("base",), str(path))
    if not isinstance(base, str):
        raise InputError(f"{place}: base: expected the path of one YAML file, got {base!r}")
    parent = path.parent / Path(base).expanduser()
    chain = (*children, path)
    if not parent.is_file():
        raise InputError(f"{place}: base: there is no file {parent}")
    if any(parent.samefile(child) for child in chain):
        raise InputError(f"{place}: base: the files form a cycle: {' -> '.join(map(str, (*chain, parent)))}")
    return lay_over(_read_with_bases(parent, chain), layer)


def _validate(layer: Layer, overrides: Iterable[str], folder: Path) -> Config:
    for override in overrides:
        remember(secrets_in_arguments([override]))
        try:
            layer = apply_override(layer, override, folder)
        except InputError as error:
            layer.problems.append(str(error))
    remember_secrets(layer.values)
    try:
        config = Config.model_validate(layer.values)
    except ValidationError as error:
        raise _refusal(layer.problems + explain(error, layer.places)) from None
    if layer.problems:
        raise _refusal(layer.problems)
    return config


def _refusal(problems: list[str]) -> InputError:
    if len(problems) == 1:
        return InputError(problems[0])
    return InputError("\n  ".join([f"the config has {len(problems)} problems", *problems]))


def _plain(config: Config) -> dict[str, Any]:
    tree = config.model_dump()
    for options in (tree["optimizer"], *tree["optimizer"]["groups"]):
        for key in TorchOptions.model_fields:
            if options[key] is None:
                del options[key]
    return {key: _lists_for_tuples(value) for key, value in tree.items()}


def _lists_for_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _lists_for_tuples(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_lists_for_tuples(item) for item in value]
    return str(value) if isinstance(value, Path) else value


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Quote what mpt would read as a number, and escape what a reader would take for a line break."""
        bare = isinstance(plain_value(text), str) and text.isprintable()
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if bare else '"')


_Dumper.add_representer(str, _Dumper.represent_text)
