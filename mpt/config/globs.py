"""Globs over the names of modules and parameters."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from mpt.config.section import did_you_mean
from mpt.errors import InputError


def select(patterns: str | Iterable[str], names: Iterable[str], key: str) -> list[str]:
    """The names that match any glob, in their own order. A glob that matches nothing is an error."""
    names = list(names)
    chosen: set[str] = set()
    problems = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matches = [name for name in names if fnmatchcase(name, pattern)]
        if not matches:
            problems.append(f'{key}: "{pattern}" matches nothing{_advice(pattern, names)}')
        chosen.update(matches)
    if problems:
        raise InputError("\n".join(problems))
    return [name for name in names if name in chosen]


def _advice(pattern: str, names: list[str]) -> str:
    for wider in (f"{pattern}.*", f"*.{pattern}", f"*.{pattern}.*"):
        if any(fnmatchcase(name, wider) for name in names):
            return f'; did you mean "{wider}"?'
    examples = ", ".join([name for name in names if name][:5])
    return did_you_mean(pattern, names, cutoff=0.5) or (f"; the names begin {examples}" if examples else "")
