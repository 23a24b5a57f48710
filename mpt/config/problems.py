"""pydantic's errors in the user's terms: the place, the key, and what to write."""

import re
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from mpt.config.intervals import Interval
from mpt.config.reader import Key
from mpt.config.root import Config
from mpt.config.section import Conflicts, did_you_mean, nearest
from mpt.redaction import redact


def sections_in(annotation: Any) -> list[type[BaseModel]]:
    """The models that a field may hold."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [] if annotation is Interval else [annotation]
    return [section for argument in get_args(annotation) for section in sections_in(argument)]


def sections(root: type[BaseModel] = Config) -> list[type[BaseModel]]:
    """`root` and every model under it, once each."""
    inner = [section for field in root.model_fields.values() for section in sections_in(field.annotation)]
    return list(dict.fromkeys([root, *(found for section in inner for found in sections(section))]))


def known_keys(section: type[BaseModel] = Config, prefix: Key = ()) -> Iterator[Key]:
    """Every key of the config. Those of a list's entries come directly under the list's."""
    for name, field in section.model_fields.items():
        yield (*prefix, name)
        for inner in sections_in(field.annotation):
            yield from known_keys(inner, (*prefix, name))


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def explain(error: ValidationError, places: dict[Key, str]) -> list[str]:
    """One line for each problem."""
    lines = []
    for details in error.errors():
        for key, message in _messages(details):
            written = (places[key[:end]] for end in range(len(key), -1, -1) if key[:end] in places)
            place = next(written, None)
            lines.append(f"{place}: {message}" if place else message)
    return lines


def _messages(details: ErrorDetails) -> Iterator[tuple[Key, str]]:
    key = details["loc"]
    cause = details.get("ctx", {}).get("error")
    if isinstance(cause, Conflicts):
        for inner, message in cause.found:
            whole = (*key, *(int(part) if part.isdigit() else part for part in inner.split(".") if part))
            yield whole, f"{dotted(whole)}: {message}"
    elif details["type"] in ("extra_forbidden", "invalid_key"):
        yield key, _unknown_key(key)
    elif details["type"] == "missing":
        yield key, f"{dotted(key)} is required"
    else:
        yield key, f"{dotted(key)}: {cause or _wrong_value(details)}"


def _names_under(key: Key) -> list[str]:
    section = tuple(part for part in key if not isinstance(part, int))
    return list(dict.fromkeys(known[-1] for known in known_keys() if known[:-1] == section))


def _unknown_key(key: Key) -> str:
    name = str(key[-1])
    message = f'unknown key "{name}"' + (f" in {dotted(key[:-1])}" if key[:-1] else "")
    siblings = [other for other in _names_under(key[:-1]) if other != name] + ([] if key[:-1] else ["base"])
    if name != name.strip():
        return f"{message}; it starts or ends with a character that only looks like a space"
    if re.search("[:=]", name):
        return f"{message}; write `key: value`, with a space after the colon"
    if "." in name:
        return f"{message}; dotted keys are for the command line, so nest them here"
    spelled = _OTHER_TOOLS.get(name, name.lower().replace("-", "_"))
    if close := nearest(spelled, siblings, cutoff=0.8):
        return f'{message}; did you mean "{close}"?'
    if elsewhere := [known for known in known_keys() if known[-1] == spelled and known[:-1] != key[:-1]]:
        return f'{message}; did you mean "{dotted(min(elsewhere, key=len))}"?'
    if key[:-1] == ("model",) and not nearest(spelled, siblings):
        return f"{message}; the model's own arguments go under model.args"
    return message + (did_you_mean(spelled, siblings) or f"; the keys here are {', '.join(siblings)}")


_OTHER_TOOLS = {
    "learning_rate": "lr",
    "max_steps": "steps",
    "max_epochs": "epochs",
    "num_train_epochs": "epochs",
    "num_workers": "loader_workers",
    "gradient_accumulation_steps": "micro_batch_size",
    "accumulate_grad_batches": "micro_batch_size",
    "gradient_clip_val": "max_grad_norm",
    "grad_clip": "max_grad_norm",
    "r": "rank",
    "target_modules": "targets",
}


def _wrong_value(details: ErrorDetails) -> str:
    given = details["input"]
    shown = "null" if given is None else redact(repr(given))[:80]
    if details["type"] == "model_type":
        return (
            f"expected a mapping with keys such as {', '.join(_names_under(details['loc'])[:4])}, got {shown}"
        )
    if details["type"] == "literal_error":
        choices = re.findall(r"'([^']*)'", details["ctx"]["expected"])
        return f"expected one of {', '.join(choices)}, got {shown}{did_you_mean(str(given), choices)}"
    problem = re.sub(r"^Input should be |, unable to .*|, got a number .*", "", details["msg"])
    return (
        f"expected {problem}, got {shown}"
        if details["msg"].startswith("Input")
        else f"{problem}, got {shown}"
    )
