"""From `KEY=A,B,C` arguments to the trials of a sweep."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mpt.cache import digest
from mpt.config import Config, load_config
from mpt.config.overrides import read_override_value
from mpt.errors import InputError
from mpt.redaction import secrets_in_arguments

_MOST_TRIALS = 1000
_LONGEST_NAME = 80
_NOT_SWEPT = {
    "distributed.workers": "each trial gets one of the workers",
    "checkpoint.best": "it ranks the trials",
    "log": "it does not affect training",
}


@dataclass(frozen=True)
class Trial:
    """One combination of values. It has a config, or the reason why the values do not make one."""

    name: str  # of its run folder
    values: dict[str, str]  # by key, as typed
    config: Config | None
    problem: str = ""
    config_file: Path | None = None

    @property
    def overrides(self) -> dict[str, Any]:
        return {key: read_override_value(key, text) for key, text in self.values.items()}


def split_values(text: str) -> list[str]:
    """Split at the commas that are outside brackets and quotes: `[1,2],[3]` is two values."""
    values, depth = [""], 0
    for token in re.findall(r"""(?:^|(?<=[\s,:\[{]))(?:"[^"]*"|'[^']*')|.""", text, re.DOTALL):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and depth == 0:
            values.append("")
        else:
            values[-1] += token
    return list(dict.fromkeys(value.strip() for value in values))


def plan_trials(path: Path, arguments: Sequence[str]) -> list[Trial]:
    """Every combination, the last key varying fastest. A key with one value applies to all trials."""
    grid: dict[str, list[str]] = {}
    for argument in arguments:
        key, equals, text = (part.strip() for part in argument.partition("="))
        if not equals or key in grid:
            fault = "is given twice" if equals else "is not KEY=A,B,C, such as optimizer.lr=1e-3,3e-4"
            raise InputError(f'"{key}" {fault}')
        grid[key] = split_values(text)
    swept = [key for key, values in grid.items() if len(values) > 1]
    if not swept:
        raise InputError("Give a key with several values, such as optimizer.lr=1e-3,3e-4.")
    for key, (section, reason) in itertools.product(swept, _NOT_SWEPT.items()):
        if f"{key}.".startswith(f"{section}."):
            raise InputError(f"{key} cannot be swept, as {reason}. Give it one value.")
    for key in swept:
        if any(secrets_in_arguments([f"{key}={value}" for value in grid[key]])):
            raise InputError(
                f"{key} cannot be swept, as it holds a credential and trials are named after their values. "
                "Give the credential under a key with one value, in quotes if it has a comma."
            )
    combinations = list(itertools.islice(itertools.product(*grid.values()), _MOST_TRIALS + 1))
    if len(combinations) > _MOST_TRIALS:
        raise InputError(f"These values make more than {_MOST_TRIALS} trials. Sweep fewer at a time.")
    trials = [_trial(path, dict(zip(grid, values, strict=True)), swept) for values in combinations]
    # A combination may be invalid, as a momentum with AdamW is. A value that is never valid is a mistake.
    for key in swept:
        for value in grid[key]:
            using = [trial for trial in trials if trial.values[key] == value]
            if not any(trial.config for trial in using):
                raise InputError(using[0].problem)
    return trials


def _trial(path: Path, values: dict[str, str], swept: list[str]) -> Trial:
    own = {key: values[key] for key in swept}
    name = _folder_name(own)
    try:
        config = load_config(path, [f"{key}={text}" for key, text in values.items()])
    except InputError as error:
        return Trial(name, own, None, str(error))
    return Trial(name, own, config.model_copy(update={"name": f"{config.name}-{name}"}), config_file=path)


def _folder_name(values: dict[str, str]) -> str:
    """A name that depends on the values alone, so that a sweep finds its trials again when it is extended."""
    ends = [key.rpartition(".")[2] for key in values]
    keys = ends if len(set(ends)) == len(ends) else list(values)
    name = ",".join(f"{key}={text}" for key, text in sorted(zip(keys, values.values(), strict=True)))
    safe = re.sub(r"[^\w.,=+-]+", "_", name, flags=re.ASCII)[:_LONGEST_NAME]
    return name if safe == name else f"{safe}-{digest(values)[:8]}"
