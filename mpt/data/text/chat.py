"""Writes conversations with a chat template, and finds what the assistant must produce in them."""

import contextlib
import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from mpt.data.records.conversations import REASONING_FIELDS, ROLES, Conversation
from mpt.data.records.kinds import PICTURE, BadRecord, Message, Omission, Span
from mpt.data.records.limits import MAX_TURNS
from mpt.data.text.chat_format import ChatFormat, probe_format, shared_start, takes_arguments_as_text
from mpt.data.text.chat_marks import MarkedConversation, Part, remove_marks

_KNOWN_FIELDS = {"role", "content", "tool_calls", "tool_call_id", "name", "weight", *REASONING_FIELDS}
_OTHER_TEMPLATE = "Set data.chat_template to one that writes {}"


@dataclass(frozen=True)
class RenderedChat:
    text: str
    counted: list[Span] | None  # None: all of it
    remarks: list[str] = field(default_factory=list)  # each goes on from "3 of 10 records ..."


class ChatTemplate:
    """A tokenizer's chat template. It needs no {% generation %} tags."""

    def __init__(self, tokenizer: Any) -> None:
        if tokenizer.chat_template is None:
            raise BadRecord(
                "this model's tokenizer has no chat template for messages. Set data.chat_template"
            )
        self._tokenizer = tokenizer

    @cached_property
    def format(self) -> ChatFormat:
        return probe_format(self._tokenizer, self._write)

    def prompt(self, conversation: Conversation) -> str:
        """The text from which the model generates the assistant's next turn."""
        return self._write(conversation, True)

    def render(self, conversation: Conversation, answers_only: bool = True) -> RenderedChat:
        """The whole conversation as transformers writes it, and with `answers_only`, the spans to learn.

        A span runs from the end of a turn's generation prompt through the token that stops the turn.
        """
        if not conversation.messages:
            return RenderedChat("", None)
        if (turns := len(conversation.messages)) > MAX_TURNS:
            raise BadRecord(
                f"this conversation is too long: it has {turns:,} turns, and the limit is {MAX_TURNS:,}. "
                "Split it into several records"
            )
        layout = self._lay_out(conversation, self._write(conversation, False))
        remarks = [*layout.omissions(), *self._unread(conversation)]
        if not answers_only:
            if any(message.get("weight", 1) == 0 for message in conversation.messages):
                remarks.append(
                    "have a turn of weight 0, which is learnt all the same under data.train_on: all"
                )
            return RenderedChat(layout.text, None, list(dict.fromkeys(remarks)))
        spans = []
        for index in conversation.answers():
            if layout.omits(index):
                continue
            start, missing = self._start(layout, index)
            end = self._end(layout, index, start)
            if end > start:
                spans.append((start, end))
            if missing and index == len(conversation.messages) - 1:
                remarks.append(
                    f"have a last answer that the chat template writes without {missing!r}, which its "
                    "generation prompt ends in. The model will be prompted unlike it was trained"
                )
        if spans and not self._ends_in_stop_token(layout.text[slice(*spans[-1])]):
            remarks.append(self._unstopped())
        return RenderedChat(layout.text, spans, list(dict.fromkeys(remarks)))

    def _write(self, conversation: Conversation, add_generation_prompt: bool) -> str:
        messages = conversation.messages
        if any("tool_calls" in message for message in messages) and self._arguments_as_text:
            conversation = Conversation([_with_text_arguments(m) for m in messages], conversation.options)
        return self._apply(conversation, add_generation_prompt)

    def _apply(self, conversation: Conversation, add_generation_prompt: bool) -> str:
        settings = conversation.options | {"tokenize": False, "add_generation_prompt": add_generation_prompt}
        messages = conversation.messages
        if self._needs_parts or any(PICTURE in message["content"] for message in messages):
            messages = list(map(_in_parts, messages))
        try:
            return self._tokenizer.apply_chat_template(messages, **settings)
        except Exception as error:
            raise BadRecord(f"the chat template refuses this conversation: {error}") from None

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether the template writes a turn's words only from a list of parts, as LLaVA's does."""

        def writes(message: Message) -> bool:
            with contextlib.suppress(Exception):
                return "mptwords" in self._tokenizer.apply_chat_template([message], tokenize=False)
            return False

        turn = {"role": "user", "content": "mptwords"}
        return not writes(turn) and writes(_in_parts(turn))

    @cached_property
    def _arguments_as_text(self) -> bool:
        return takes_arguments_as_text(self._apply)

    def _lay_out(self, conversation: Conversation, text: str) -> "_Layout":
        def attempt(unmarked: set[int]) -> _Layout | None:
            marked = MarkedConversation(conversation, unmarked)
            with contextlib.suppress(BadRecord):
                plain, positions = remove_marks(self._write(marked.conversation, False))
                if plain == text:
                    return _Layout(text, marked.conversation, marked.parts, positions, unmarked)
            return None

        if layout := attempt(set()):
            return layout
        # The template looks at how some part ends, as Qwen 3's does for </tool_response>: leave those bare.
        numbers = set(range(len(MarkedConversation(conversation).parts)))
        layout = attempt({number for number in numbers if attempt(numbers - {number}) is None})
        if layout is None:
            raise BadRecord("the chat template writes this conversation differently each time")
        return layout

    def _start(self, layout: "_Layout", index: int) -> tuple[int, str]:
        """Where a turn's generation prompt ends in the text, and the end of that prompt if the text lacks it.

        Templates rewrite earlier turns as a conversation grows, so the prompt is not always a prefix of
        the text. Only what it has after the previous message is compared.
        """
        anchor, lead = 0, None
        with contextlib.suppress(BadRecord):
            prompt, positions = remove_marks(self._write(layout.marked.before(index), True))
            anchor, lead = layout.last_in_common(positions, prompt)
        following = layout.text[anchor : layout.first_mark_from(index, anchor)]
        if lead is not None and following.startswith(lead):
            return anchor + len(lead), ""
        header, prompt = self.format.header, self.format.generation_prompt
        if header and header in following:
            at = following.index(header) if lead is None else _nth(following, header, lead.count(header))
            written = shared_start(prompt, following[at:])
            return anchor + at + len(written), prompt[len(written) :]
        if lead is None and index > 0:
            raise BadRecord(
                f"the chat template cannot write the prompt of message {index + 1}, so its tokens cannot be "
                "told from the others. Set data.train_on: all, or give a plainer data.chat_template"
            )
        return anchor + len(shared_start(lead or "", following)), ""

    def _end(self, layout: "_Layout", index: int, start: int) -> int:
        """Where the token that stops a turn ends in the text."""
        words_end = max([start, *layout.marks_of(index)])
        rest = layout.text[words_end : layout.first_mark_from(index + 1, words_end)]
        message, chat = layout.marked.messages[index], self.format
        is_last = index == len(layout.marked.messages) - 1
        usual = (chat.last_end, chat.earlier_end) if is_last else (chat.earlier_end, chat.last_end)
        for end in (chat.call_end, *usual) if "tool_calls" in message else usual:
            if end and end in rest:
                return words_end + rest.index(end) + len(end)
        return len(layout.text) if is_last else words_end

    def _ends_in_stop_token(self, answer: str) -> bool:
        chat = self.format
        return bool(chat.stop_tokens) and answer.endswith(
            (*chat.stop_tokens, chat.earlier_end or chat.last_end)
        )

    def _unstopped(self) -> str:
        ending = self.format.last_end.strip()
        if not ending or self.format.stop_tokens:
            problem = "with no special token, so nothing teaches the model to stop there"
        else:
            problem = f"with {ending!r}, which is no single token, so generate() stops only with stop_strings"
        fix = "End each answer with {{ eos_token }} in data.chat_template"
        return f"have a last answer that the chat template ends {problem}. {fix}"

    def _unread(self, conversation: Conversation) -> list[str]:
        source = str(self._tokenizer.chat_template)
        remarks = []
        for message in conversation.messages:
            if message["role"] not in ROLES and message["role"] not in source:
                remarks.append(f'have a turn of the unknown role "{message["role"]}", which is not an answer')
            for key in message:
                if key not in _KNOWN_FIELDS and key not in source:
                    remarks.append(f'have a message with the field "{key}", which the chat template ignores')
        return remarks


@dataclass(frozen=True)
class _Layout:
    """A conversation's text, and where in it each of the conversation's parts ends."""

    text: str
    marked: Conversation
    parts: list[Part]
    positions: dict[int, int]  # by the part's number; a part that the template leaves out has none
    unmarked: set[int]

    def marks_of(self, index: int) -> list[int]:
        return [at for number, at in self.positions.items() if self.parts[number].message == index]

    def first_mark_from(self, index: int, position: int) -> int:
        """The first mark past `position` of message `index` or a later one, or else the end of the text."""
        later = (
            at
            for number, at in self.positions.items()
            if at > position and (message := self.parts[number].message) is not None and message >= index
        )
        return min(later, default=len(self.text))

    def last_in_common(self, positions: dict[int, int], prompt: str) -> tuple[int, str]:
        """Where the prompt's last message ends in this text, and what the prompt has after that."""
        common = [n for n in positions if n in self.positions and self.parts[n].message is not None]
        if not common:
            return 0, prompt
        number = max(common, key=lambda n: (self.parts[n].message, positions[n]))
        return self.positions[number], prompt[positions[number] :]

    def omits(self, index: int) -> bool:
        """Whether a message has words or tool calls, of which the template writes none."""
        own = [n for n, part in enumerate(self.parts) if part.message == index and part.kind != "name"]
        return bool(own) and all(self._is_omitted(number) for number in own)

    def omissions(self) -> list[str]:
        return [self._remark(part) for number, part in enumerate(self.parts) if self._is_omitted(number)]

    def _is_omitted(self, number: int) -> bool:
        return number not in self.positions and number not in self.unmarked

    def _remark(self, part: Part) -> str:
        left_out = "that the chat template leaves out"
        if part.message is None:
            return Omission(f'have "{part.kind}" {left_out}. {_OTHER_TEMPLATE.format("them")}')
        messages = self.marked.messages
        if part.kind == "call":
            return Omission(
                f"have a tool call {left_out}, so it is not learnt. {_OTHER_TEMPLATE.format('tool_calls')}"
            )
        if part.kind == "name":
            return f'have a message with a "name" {left_out}'
        if part.kind == "content":
            return Omission(f"have words of the role {messages[part.message]['role']} {left_out}")
        if part.message == len(messages) - 1:
            return Omission(f"have reasoning {left_out}, so it is not learnt. {_OTHER_TEMPLATE.format('it')}")
        return (
            f"have reasoning in an earlier turn {left_out}, so it is not learnt. "
            "To learn it, add a record that ends with that turn"
        )


def _nth(text: str, wanted: str, count: int) -> int:
    """Where `wanted` starts for the `count`th time in `text`, or for the last time if it has fewer."""
    at = text.index(wanted)
    for _ in range(count - 1):
        at = max(at, text.find(wanted, at + len(wanted)))
    return at


def _in_parts(message: Message) -> Message:
    """Return a turn with its content as a list of text and image parts. A tool's text stays a string."""
    texts = message["content"].split(PICTURE)
    if len(texts) == 1 and message["role"] not in ("system", "user", "assistant"):
        return message
    parts = [part for text in texts for part in ({"type": "image"}, {"type": "text", "text": text})][1:]
    return message | {"content": [part for part in parts if part.get("text") != ""] or parts}


def _with_text_arguments(message: Message) -> Message:
    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return (
        message | {"tool_calls": list(map(as_text, message["tool_calls"]))}
        if "tool_calls" in message
        else message
    )
