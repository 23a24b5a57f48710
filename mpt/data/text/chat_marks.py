"""Finds where a chat template puts each part of a conversation, by ending each with a mark."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from mpt.data.records.conversations import REASONING_FIELDS, Conversation
from mpt.data.records.kinds import Message

# Private-use characters, which no template writes. Some write them as JSON escapes.
_MARK = re.compile(r"(?:\ue000|\\ue000)mpt(\d+)(?:\ue001|\\ue001)")


@dataclass(frozen=True)
class Part:
    kind: str  # content, reasoning, call, name, tools or documents
    message: int | None  # None for tools and documents


class MarkedConversation:
    """A copy of a conversation with a numbered mark after each of its parts, but for those in `unmarked`."""

    def __init__(self, conversation: Conversation, unmarked: Collection[int] = ()) -> None:
        self.parts: list[Part] = []  # by number
        self._unmarked = unmarked
        messages = [self._message(message, index) for index, message in enumerate(conversation.messages)]
        options = dict(conversation.options)
        for kind in ("tools", "documents"):
            if kind in options:
                options[kind] = [self._described(entry, Part(kind, None)) for entry in options[kind]]
        self.conversation = Conversation(messages, options)

    def _message(self, message: Message, index: int) -> Message:
        marked = dict(message)
        thought, end, content = message["content"].rpartition("</think>")
        if message["role"] != "assistant":
            thought, end, content = "", "", message["content"]
        if thought.replace("<think>", "").strip():
            thought = self._mark(thought, Part("reasoning", index))
        marked["content"] = thought + end + self._mark(content, Part("content", index))
        # transformers takes these fields for one and the same, so they share one mark.
        if fields := [key for key in REASONING_FIELDS if isinstance(message.get(key), str)]:
            reasoning = self._mark(message[fields[0]], Part("reasoning", index))
            marked |= {key: reasoning for key in fields if message[key] == message[fields[0]]}
        if isinstance(message.get("name"), str) and message["role"] in ("system", "user", "assistant"):
            marked["name"] = self._mark(message["name"], Part("name", index))
        if "tool_calls" in message:
            marked["tool_calls"] = [self._described(c, Part("call", index)) for c in message["tool_calls"]]
        return marked

    def _described(self, entry: Any, part: Part) -> Any:
        """A tool, a call or a document, marked in the field that no template that shows it would omit."""
        if not isinstance(entry, dict):
            return entry
        if isinstance(entry.get("function"), dict):
            return entry | {"function": self._described(entry["function"], part)}
        key = next((key for key in ("name", "text") if isinstance(entry.get(key), str)), None)
        return entry | {key: self._mark(entry[key], part)} if key else entry

    def _mark(self, text: str, part: Part) -> str:
        """The mark goes before any space at the end, which templates often trim."""
        words = text.rstrip()
        if not words:
            return text
        number = len(self.parts)
        self.parts.append(part)
        return text if number in self._unmarked else f"{words}\ue000mpt{number}\ue001{text[len(words) :]}"


def remove_marks(marked: str) -> tuple[str, dict[int, int]]:
    """The text without its marks, and where in it each number first stood."""
    positions: dict[int, int] = {}
    removed = 0
    for found in _MARK.finditer(marked):
        positions.setdefault(int(found[1]), found.start() - removed)
        removed += len(found[0])
    return _MARK.sub("", marked), positions
