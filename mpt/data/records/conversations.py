"""Checks a record's messages, and brings them to the form that chat templates expect."""

import difflib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mpt.data.records.fields import shown
from mpt.data.records.kinds import BadRecord, Message

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function", "observation")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")

# How other tools mark a turn, each with the value that means "learn it".
TURN_MARKS = dict.fromkeys(("loss", "loss_scale", "loss_mask", "train", "training"), True) | {"masked": False}

_TRUTHS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_OTHER_NAMES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bot", "ai", "model"), "assistant")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    options: dict[str, Any] = field(default_factory=dict)  # for apply_chat_template, such as tools

    def answers(self) -> list[int]:
        """The positions of the assistant's turns that are to be learnt."""
        return [
            index
            for index, message in enumerate(self.messages)
            if message["role"] == "assistant" and message.get("weight", 1)
        ]

    def before(self, index: int) -> "Conversation":
        return replace(self, messages=self.messages[:index])

    def without_last_answer(self) -> "Conversation":
        answered = self.messages and self.messages[-1]["role"] == "assistant"
        return self.before(-1) if answered else self


def read_conversation(messages: Any, record: Mapping[str, Any]) -> Conversation:
    """The conversation of `messages`, with the tools and template arguments that `record` gives."""
    if not isinstance(messages, list):
        raise BadRecord(f"the messages must be a list, not {shown(messages)}")
    options = dict(_parsed(record.get("chat_template_kwargs"), dict, '"chat_template_kwargs"'))
    functions = _parsed(record.get("functions"), list, '"functions"')
    tools = _parsed(record.get("tools"), list, '"tools"') or [
        {"type": "function", "function": function} for function in functions
    ]
    documents = _parsed(record.get("documents"), list, '"documents"')
    options |= {name: value for name, value in (("tools", tools), ("documents", documents)) if value}
    if any(isinstance(message, dict) and message.get("role") == "function_call" for message in messages):
        messages = list(map(_from_sharegpt_tools, messages))
    return Conversation([_message(given, f"message {n}") for n, given in enumerate(messages, 1)], options)


def with_weights(messages: list[Any]) -> list[Any]:
    """Return the turns with weight 0 on each answer that is empty, or that is marked as not to be learnt."""
    weighed = []
    for number, message in enumerate(messages, 1):
        if isinstance(message, dict):
            marks = {name: message[name] for name in TURN_MARKS if message.get(name) is not None}
            message = {key: value for key, value in message.items() if key not in TURN_MARKS}
            for name, value in marks.items():
                if str(value).lower() not in _TRUTHS:
                    raise BadRecord(
                        f'the "{name}" of message {number} is {shown(value)}. Write true or false'
                    )
            if str(message.get("role")).strip().lower() in ("assistant", "function_call", "tool_call") and (
                is_blank([message]) or any(_TRUTHS[str(v).lower()] != TURN_MARKS[n] for n, v in marks.items())
            ):
                message["weight"] = 0
        weighed.append(message)
    return weighed


def is_blank(answer: Any) -> bool:
    """Return whether a text, or a list of turns or of their parts, says nothing and calls no tool."""
    if isinstance(answer, list):
        return all(map(is_blank, answer))
    if not isinstance(answer, dict):
        return answer is None or (isinstance(answer, str) and not answer.strip())
    if "role" not in answer:
        return answer.get("type") == "text" and is_blank(answer.get("text"))
    others = ("tool_calls", "function_call", *REASONING_FIELDS)
    return is_blank(answer.get("content")) and not any(answer.get(name) for name in others)


def with_tool_turns(messages: list[Any]) -> list[Any]:
    """Return the turns with ms-swift's `tool_call` and `tool_response` in OpenAI's form."""
    turns: list[Any] = []
    for message in messages:
        role = message.get("role") if isinstance(message, dict) else None
        if role != "tool_call":
            turns.append(message | {"role": "tool"} if role == "tool_response" else message)
            continue
        call = _from_sharegpt_tools(message | {"role": "function_call"})
        if turns and isinstance(turns[-1], dict) and turns[-1].get("role") == "assistant":
            before = turns.pop()
            earlier = _parsed(before.get("tool_calls"), list, '"tool_calls"')
            call = call | before | {"tool_calls": earlier + call["tool_calls"]}
        turns.append(call)
    return turns


def _from_sharegpt_tools(message: Any) -> Any:
    """ShareGPT files give a call a turn of its own, as JSON, and call its result an observation."""
    role = message.get("role") if isinstance(message, dict) else None
    if role != "function_call":
        return message | {"role": "tool"} if role == "observation" else message
    content = message.get("content")
    several = isinstance(content, list) or str(content).lstrip().startswith("[")
    calls = _parsed(content, list if several else dict, "value of a function_call")
    return message | {"role": "assistant", "content": "", "tool_calls": calls if several else [calls]}


def _message(given: Any, place: str) -> Message:
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise BadRecord(f'{place} needs a "role" and a "content", as strings: {shown(given)}')
    # Templates test whether a key is there, and a table gives every message every key.
    message = {key: value for key, value in given.items() if value is not None}
    message["role"] = _role(message["role"], place)
    calls = _parsed(message.pop("tool_calls", None), list, f'"tool_calls" of {place}')
    if "function_call" in message:
        calls = [*calls, message.pop("function_call")]
    if calls:
        message["tool_calls"] = [_tool_call(call, place) for call in calls]
    if "content" not in message and not calls:
        raise BadRecord(f'{place} needs a "role" and a "content", as strings: {shown(given)}')
    message["content"] = _content(message.get("content", ""), message["role"], place)
    if message.get("weight", 1) not in (0, 1):
        raise BadRecord(
            f'the "weight" of {place} is {shown(message["weight"])}. '
            "It must be 1, or 0 for a turn that is not to be learnt"
        )
    return message


def _role(given: str, place: str) -> str:
    role = given.strip().lower()
    if role in ROLES:
        return role
    meant = _OTHER_NAMES.get(role) or next(iter(difflib.get_close_matches(role, ROLES, 1, 0.7)), None)
    if meant or not role:
        raise BadRecord(f'{place} has the role "{given}". Write "{meant or "user"}", if that is meant')
    return role


def _content(content: Any, role: str, place: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        for part in content:
            if part["type"] != "text" or not isinstance(part.get("text"), str):
                problem = (
                    "which only the task vision-language reads. It needs a model that takes pictures, and "
                    "model.task may have to name it"
                    if "image" in str(part["type"])
                    else "but mpt reads only text and pictures"
                )
                raise BadRecord(f'{place} has a part of type "{part["type"]}", {problem}')
        return "".join(part["text"] for part in content)
    if role in ("tool", "ipython", "function"):
        return json.dumps(content, ensure_ascii=False)
    raise BadRecord(f'the "content" of {place} must be a string, not {shown(content)}')


def _tool_call(call: Any, place: str) -> dict[str, Any]:
    """The call as transformers takes it. OpenAI's files hold its arguments as a string of JSON."""
    if isinstance(call, dict) and "function" not in call:
        call = {"id": call.get("id"), "function": {key: call.get(key) for key in ("name", "arguments")}}
    function = call["function"] if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecord(f'a tool call of {place} needs a "function" with a "name": {shown(call)}')
    arguments = _parsed(function.get("arguments"), dict, f'"arguments" of {function["name"]} in {place}')
    present = {key: value for key, value in call.items() if value is not None}
    return {"type": "function"} | present | {"function": function | {"arguments": arguments}}


def _parsed(value: Any, kind: type, name: str) -> Any:
    """A list or a mapping, which may be absent or written as a string of JSON."""
    if value is None or (isinstance(value, str) and not value.strip()):
        return kind()
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise BadRecord(f"the {name} must be valid JSON ({error}): {shown(value)}") from None
    if not isinstance(value, kind):
        wanted = "a list" if kind is list else "an object"
        raise BadRecord(f"the {name} must be {wanted}, not {shown(value)}")
    return value
