"""Finds how a chat template opens and ends the assistant's turns, by trying it on made-up conversations."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mpt.data.records.conversations import Conversation
from mpt.data.records.kinds import BadRecord, Message

Write = Callable[[Conversation, bool], str]  # the second argument is add_generation_prompt

_PIECES = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]|\w+|.", re.DOTALL)
_QUESTION, _ANSWER, _NEXT = "mptquestion", "mptanswer", "mptnext"
_CALL_ID = "call00001"  # Mistral's templates demand nine letters or digits
_TOOL = {
    "type": "function",
    "function": {
        "name": "look_up",
        "description": "Looks a word up.",
        "parameters": {
            "type": "object",
            "properties": {"word": {"type": "string", "description": "The word."}},
            "required": ["word"],
        },
    },
}


@dataclass(frozen=True)
class ChatFormat:
    """Each `*_end` is one token where the template writes one there, else its plain text, or empty."""

    generation_prompt: str = ""
    header: str = ""  # the part of the generation prompt that earlier turns have too
    last_end: str = ""  # ends an answer that is the last message
    earlier_end: str = ""  # ends an answer that more messages follow
    call_end: str = ""  # ends a turn that calls tools
    stop_tokens: tuple[str, ...] = ()


def shared_start(first: str, second: str) -> str:
    """What both texts start with, never ending inside a word or a marker such as <|user|>."""
    length = 0
    for ours, theirs in zip(_PIECES.finditer(first), _PIECES.finditer(second), strict=False):
        if ours[0] != theirs[0]:
            break
        length = ours.end()
    return first[:length]


def probe_format(tokenizer: Any, write: Write) -> ChatFormat:
    tokens = _Tokens(tokenizer)
    question, answer = _said("user", _QUESTION), _said("assistant", _ANSWER)
    try:
        asked, prompt = (write(Conversation([question]), invite) for invite in (False, True))
        last = write(Conversation([question, answer]), False)
        longer = write(
            Conversation([question, answer, _said("user", _NEXT), _said("assistant", "Yes.")]), False
        )
    except BadRecord:
        return ChatFormat(last_end=tokens.eos, earlier_end=tokens.eos)

    after_question = _between(prompt, _QUESTION)
    question_end = shared_start(_between(asked, _QUESTION), after_question)
    generation_prompt = after_question[len(question_end) :]
    starts = [generation_prompt[: piece.end()] for piece in _PIECES.finditer(generation_prompt)]
    header = next((start for start in reversed(starts) if start in _between(longer, _QUESTION, _ANSWER)), "")
    user_end = next(iter(tokens.within(after_question)), "")

    after_last, after_earlier = _between(last, _ANSWER), _between(longer, _ANSWER, _NEXT)
    both = shared_start(after_last, after_earlier)
    last_end = tokens.end_in(both, user_end) or tokens.end_in(after_last, user_end) or _plain_end(after_last)
    earlier_end = tokens.end_in(both, user_end) or both.strip() or tokens.end_in(after_earlier, "") or both
    call_end = _call_end(write, tokens, last_end, earlier_end)
    # gpt-oss ends earlier answers with the token that ends every message, and that also ends its reasoning.
    ends = [last_end, call_end] + ([] if earlier_end == user_end and last_end else [earlier_end])
    stop_tokens = tuple(end for end in dict.fromkeys(ends) if end in tokens)
    return ChatFormat(generation_prompt, header, last_end, earlier_end, call_end, stop_tokens)


def takes_arguments_as_text(write: Write) -> bool:
    """Whether a tool call's arguments must be a string of JSON, as DeepSeek's templates demand."""
    with contextlib.suppress(BadRecord):
        text = write(_calling({"word": _ANSWER}), False)
        return repr({"word": _ANSWER}) in text
    with contextlib.suppress(BadRecord):
        return _ANSWER in write(_calling(f'{{"word": "{_ANSWER}"}}'), False)
    return False


def _call_end(write: Write, tokens: "_Tokens", last_end: str, earlier_end: str) -> str:
    result = _said("tool", _NEXT) | {"tool_call_id": _CALL_ID, "name": "look_up"}
    with contextlib.suppress(BadRecord):
        after = _between(write(_calling({"word": _ANSWER}), False), _ANSWER)
        if not last_end:
            # As in GLM: a turn has no end of its own, and the model stops by opening the next one.
            followed = _between(write(_calling({"word": _ANSWER}, result), False), _ANSWER, _NEXT)
            return tokens.end_in(followed[len(shared_start(after, followed)) :], "")
        if not any(end and end in after for end in (last_end, earlier_end)):
            return next(reversed(tokens.within(after)), "")
    return ""


class _Tokens:
    """The tokens that a tokenizer never splits."""

    def __init__(self, tokenizer: Any) -> None:
        self.eos: str = tokenizer.eos_token or ""
        added = {*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens}
        self._texts = {text for text in added if text.strip()}

    def __contains__(self, text: str) -> bool:
        return text in self._texts

    def within(self, text: str) -> list[str]:
        present = sorted((token for token in self._texts if token in text), key=len, reverse=True)
        return re.findall("|".join(map(re.escape, present)), text) if present else []

    def end_in(self, text: str, likely: str) -> str:
        """The token in `text` that ends a turn. One such as </answer> may come before it."""
        found = self.within(text)
        return next((token for token in (self.eos, likely, *found) if token in found), "")


def _plain_end(text: str) -> str:
    return text.strip() or text


def _between(text: str, first: str, second: str | None = None) -> str:
    rest = text.partition(first)[2]
    return rest.partition(second)[0] if second else rest


def _said(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _calling(arguments: dict[str, str] | str, *later: Message) -> Conversation:
    call = {"type": "function", "id": _CALL_ID, "function": {"name": "look_up", "arguments": arguments}}
    messages = [_said("user", _QUESTION), _said("assistant", "") | {"tool_calls": [call]}, *later]
    return Conversation(messages, {"tools": [_TOOL]})
