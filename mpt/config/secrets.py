"""Taking the tokens, keys and passwords out of a config, and putting them back for a resume."""

import re
from collections.abc import Iterator
from typing import Any, TypeVar

from pydantic import BaseModel

from mpt.redaction import is_secret, option_secret, remember, remember_environment, split_text

T = TypeVar("T")
Key = tuple[Any, ...]
_ABSENT: Any = object()


def without_secrets(settings: T) -> T:
    """Return a config, a section or plain values as they may be stored, shown or compared.

    A key that holds a credential is left out, and a URL loses its login.
    """
    for key, _, harmless, _ in list(_find(settings)):
        settings = _replaced(settings, key, harmless)
    return settings


def secret_keys(settings: object) -> list[str]:
    """Return the dotted keys that `without_secrets` changes."""
    return [_dotted(key) for key, *_ in _find(settings)]


def remember_secrets(settings: object) -> None:
    """Have this process hide the credentials of these settings, and of the environment, in all its output."""
    remember(secret for *_, secrets in _find(settings) for secret in secrets)
    remember_environment()


def with_secrets_of(original: object, saved: T, keys: list[str]) -> T:
    """Return `saved` with the credentials that `original` has under `keys`, where the rest still matches."""
    for key, value, harmless, _ in _find(original):
        parent: Any = saved
        for name in key[:-1]:
            parent = _entries(parent).get(name)
        here = _entries(parent).get(key[-1], _ABSENT)
        if _dotted(key) in keys and here == harmless and (here is not _ABSENT or isinstance(parent, dict)):
            saved = _replaced(saved, key, value)
    return saved


def _find(settings: object, path: Key = (), free: bool = False) -> Iterator[tuple[Key, Any, Any, list[str]]]:
    """Yield each key with credentials: its value, what is left of that, and the credentials.

    Only a free mapping, such as `args`, has names that tell. mpt's own keys can hold one only in a URL.
    """
    free = free or isinstance(settings, dict)
    for name, value in _entries(settings).items():
        key = (*path, name)
        if isinstance(settings, dict) and any(is_secret(str(each), value) for each in _names(settings, name)):
            yield key, value, _ABSENT, list(_texts(value))
        elif free and isinstance(settings, list) and _follows_its_name(settings, name):
            yield key, value, "", list(_texts(value))
        elif not isinstance(value, str):
            yield from _find(value, key, free)
        elif free or re.match(r"\S+://", value):
            harmless, secrets = split_text(value)
            if secrets:
                yield key, value, harmless, secrets


def _names(settings: dict[Any, Any], key: object) -> list[object]:
    """An entry such as `{name: api_key, value: ...}` has its name beside it."""
    return [key, settings.get("name")] if key == "value" else [key]


def _follows_its_name(items: list[Any], at: int) -> bool:
    """Return whether an item is the value of an option or a header, as in `[--password, ...]`."""
    name, value = items[at - 1] if at else None, items[at]
    if not (isinstance(name, str) and isinstance(value, str)) or value.startswith("--"):
        return False
    if re.fullmatch(r"--?[\w-]+", name):
        return bool(option_secret(name, value, of_curl=str(items[0]).endswith("curl")))
    return bool(re.fullmatch(r"(?i:x-[\w-]+|authorization)", name)) and is_secret(name, value)


def _entries(value: object) -> dict[Any, Any]:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return dict(value) if isinstance(value, dict | BaseModel) else {}


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str | int) and not isinstance(value, bool):
        yield str(value)
        yield from re.findall(r"\A(?:Bearer|Basic|Token) (\S+)\Z", str(value))
    for item in _entries(value).values():
        yield from _texts(item)


def _replaced(settings: Any, key: Key, value: Any) -> Any:
    name, entries = key[0], _entries(settings)
    entries[name] = _replaced(entries[name], key[1:], value) if key[1:] else value
    if isinstance(settings, BaseModel):
        return settings.model_copy(update={name: entries[name]})
    kept = {name: item for name, item in entries.items() if item is not _ABSENT}
    return kept if isinstance(settings, dict) else type(settings)(kept.values())


def _dotted(key: Key) -> str:
    return ".".join(map(str, key))
