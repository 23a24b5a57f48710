"""Keeping the keys and tokens of experiment trackers out of what is saved."""

import os
import re
from collections.abc import Iterable
from typing import Any

from mpt.config.log import LogConfig
from mpt.config.root import Config

_NAME = r"(?:[\w-]*[_-])?(?:(?:api|access)?key|token|secret|password|passwd|credentials?|auth(?:orization)?)"
_SECRET_NAME = re.compile(_NAME, re.IGNORECASE)
_IN_URL = re.compile(rf"(?<=://)[^/\s]+@|(?<=[?&]){_NAME}=[^&\s]*&?", re.IGNORECASE)
_CREDENTIAL_KEY = re.compile(r"(api|access|secret|private)[_-]?key", re.IGNORECASE)
_SHORTEST_KEY = 20
_SHORTEST = 6  # replacing a shorter value wherever it occurs would garble the text around it


def split_secrets(config: Config) -> tuple[Config, list[str]]:
    """The config without the credentials under `log`, and those credentials."""
    secrets: list[str] = []

    def strip(value: Any) -> Any:
        if isinstance(value, dict):
            hidden = {key for key, item in value.items() if _is_secret(str(key), item)}
            secrets.extend(value[key] for key in hidden)
            return {key: strip(item) for key, item in value.items() if key not in hidden}
        if isinstance(value, list):
            return [strip(item) for item in value]
        if isinstance(value, str):
            secrets.extend(_IN_URL.findall(value))
            return _IN_URL.sub("", value)
        return value

    log = LogConfig.model_validate(strip(config.log.model_dump()))
    return config.model_copy(update={"log": log}), secrets


def redact(text: str, secrets: Iterable[str]) -> str:
    """`text` without these secrets, those of the environment, or the credentials of any URL."""
    inherited = [v for name, v in os.environ.items() if _is_secret(name, v) and len(v) >= _SHORTEST]
    text = _IN_URL.sub("", text)
    for secret in sorted(filter(None, {*secrets, *inherited}), key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


def _is_secret(name: str, value: Any) -> bool:
    if not (isinstance(value, str) and _SECRET_NAME.fullmatch(name)):
        return False
    # `metric_key: loss` is no credential, so other keys than the well-known ones must also look like one.
    doubtful = name.lower().endswith("key") and not _CREDENTIAL_KEY.search(name)
    return not doubtful or len(value) >= _SHORTEST_KEY
