"""The layouts of record that mpt knows, such as Alpaca's, and how each becomes what a task takes."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from mpt.data.records.fields import (
    as_image,
    as_label,
    as_messages,
    as_string,
    as_text_or_messages,
    from_cell,
)
from mpt.data.records.kinds import BadRecord, Kind, Message

Values = dict[str, Any]
Checks = Mapping[str, Callable[[Any], Any]]


@dataclass(frozen=True)
class Layout:
    title: str
    kind: Kind
    inputs: Checks
    answers: Checks = field(default_factory=dict)  # needed to train, and not to predict
    optional: Checks = field(default_factory=dict)  # absent, null or empty in any record
    convert: Callable[[Values], Values] = dict

    @property
    def checks(self) -> Checks:
        return {**self.inputs, **self.answers, **self.optional}


def _turns(role: str, content: str | list[Message] | None) -> list[Message]:
    if content is None:
        return []
    return [{"role": role, "content": content}] if isinstance(content, str) else content


def _conversation(values: Values, turns: list[Message]) -> Values:
    """Many data sets keep the system prompt in a field of its own, and some repeat it as the first turn."""
    has_system = turns and isinstance(turns[0], dict) and turns[0].get("role") == "system"
    if has_system and values.get("system") not in (None, turns[0].get("content")):
        raise BadRecord('the field "system" differs from the system message. Keep one of them')
    system = [] if has_system else _turns("system", values.get("system"))
    return {"messages": system + turns} | {name: values[name] for name in TEMPLATE_FIELDS if name in values}


def _prompted_chat(values: Values) -> Values:
    """The assistant's turns within the prompt are context, and are not learnt."""
    prompt = [
        turn | {"weight": 0} if isinstance(turn, dict) and turn.get("role") == "assistant" else turn
        for turn in _turns("user", values["prompt"])
    ]
    return _conversation(values, prompt + _turns("assistant", values.get("completion")))


def _request(values: Values) -> str:
    return "\n\n".join(values[name] for name in ("instruction", "input") if values.get(name))


def _alpaca_chat(values: Values) -> Values:
    return _conversation(values, _turns("user", _request(values)) + _turns("assistant", values.get("output")))


def _alpaca_text(values: Values) -> Values:
    prompt = "".join(f"{part}\n\n" for part in (values.get("system"), _request(values)) if part)
    return {"prompt": prompt} | ({"completion": values["output"]} if "output" in values else {})


def _preference(values: Values) -> Values:
    beside = {name: values.pop(name) for name in TEMPLATE_FIELDS if name in values}
    found = _prompt_and_answers(values)
    if isinstance(found["prompt"], str) and (given := [name for name, value in beside.items() if value]):
        raise BadRecord(f'"{given[0]}" needs a chat template. Give the prompt or the answers as messages')
    return found | beside


def _prompt_and_answers(values: Values) -> Values:
    """The prompt, and what follows it in each answer. Answers may repeat the prompt or hold it alone."""
    prompt, chosen, rejected = (values.get(name) for name in ("prompt", "chosen", "rejected"))
    if not any(isinstance(value, list) for value in (prompt, chosen, rejected)):
        if prompt is not None:
            return values
        # Cut before white space, where a tokenizer splits anyway.
        shared = os.path.commonprefix([values["chosen"], values["rejected"]])  # noqa: RUF071
        cut = len(shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)].rstrip())
        return _split(values["chosen"], values["rejected"], cut)
    chosen, rejected = _turns("assistant", chosen), _turns("assistant", rejected)
    pairs = zip(chosen[:-1], rejected[:-1], strict=False)
    cut = next((at for at, (a, b) in enumerate(pairs) if a != b), max(min(len(chosen), len(rejected)) - 1, 0))
    opening = chosen[0].get("role") if chosen and isinstance(chosen[0], dict) else None
    if prompt is None or (cut and opening != "assistant"):
        return _split(chosen, rejected, cut)
    return {"prompt": _turns("user", prompt), "chosen": chosen, "rejected": rejected}


def _split(chosen: Any, rejected: Any, cut: int) -> Values:
    if not cut:
        raise BadRecord('the record has no "prompt", and its two answers do not start with a common one')
    return {"prompt": chosen[:cut], "chosen": chosen[cut:], "rejected": rejected[cut:]}


TEMPLATE_FIELDS = dict.fromkeys(("tools", "functions", "documents", "chat_template_kwargs"), from_cell)
_BESIDE_TURNS = {"system": as_string, **TEMPLATE_FIELDS}
_ALPACA = {"instruction": as_string}, {"output": as_string}, {"input": as_string, "system": as_string}
_ANSWERS = dict.fromkeys(("chosen", "rejected"), as_text_or_messages)

TEXTS = Layout("texts", "text", {"text": as_string})
COMPLETION = Layout("completions", "completion", {"prompt": as_string}, {"completion": as_string})
PROMPTED_CHAT = Layout(
    "completions of conversations",
    "messages",
    {"prompt": as_text_or_messages},
    {"completion": as_text_or_messages},
    _BESIDE_TURNS,
    _prompted_chat,
)
ALPACA = Layout("Alpaca instructions", "messages", *_ALPACA, _alpaca_chat)
PLAIN_ALPACA = Layout("Alpaca instructions, with no chat template", "completion", *_ALPACA, _alpaca_text)

# A source has the first layout whose fields its first record has.
LAYOUTS = (
    Layout(
        "conversations",
        "messages",
        {"messages": as_messages},
        optional=_BESIDE_TURNS,
        convert=lambda values: _conversation(values, values["messages"]),
    ),
    COMPLETION,
    Layout(
        "preferences", "preference", {"prompt": as_text_or_messages}, _ANSWERS, TEMPLATE_FIELDS, _preference
    ),
    Layout("preferences", "preference", _ANSWERS, optional=TEMPLATE_FIELDS, convert=_preference),
    Layout(
        "ShareGPT conversations",
        "messages",
        {"conversations": as_messages},
        optional=_BESIDE_TURNS,
        convert=lambda values: _conversation(values, values["conversations"]),
    ),
    ALPACA,
    Layout(
        "pairs of texts", "pairs", {"anchor": as_string}, {"positive": as_string}, {"negative": as_string}
    ),
    Layout("labelled texts", "labelled", {"text": as_string}, {"label": as_label}),
    Layout("labelled images", "image", {"image": as_image}, {"label": as_label}),
    TEXTS,
)
