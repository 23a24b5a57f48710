"""Conversations through a chat template, and where the assistant's turns lie in the result."""

from typing import Any

from mpt.data.records import BadRecord, Example, Message, Span

MARK = "\ue000mpt\ue000"  # private-use characters, which no template writes


def render_chat(tokenizer: Any, messages: list[Message]) -> Example:
    if not messages:
        return Example("")

    def render(part: list[Message], invite: bool = False) -> str:
        try:
            return tokenizer.apply_chat_template(part, tokenize=False, add_generation_prompt=invite)
        except Exception as error:
            raise BadRecord(f"the chat template refuses this conversation: {error}") from None

    text = render(messages)
    spans: list[Span] = []
    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        if index > 0:
            before, through = render(messages[:index], invite=True), render(messages[: index + 1])
            if through.startswith(before) and text.startswith(through):
                spans.append((len(before), len(through)))
                continue
        spans.append(_search(tokenizer, text, render(_marked(messages, index)), index))
    return Example(text, spans)


def _marked(messages: list[Message], index: int) -> list[Message]:
    return [message | {"content": MARK} if at == index else message for at, message in enumerate(messages)]


def _search(tokenizer: Any, text: str, marked: str, index: int) -> Span:
    """A message's words and end marker, for templates that rewrite earlier turns as they go.

    `marked` is the same conversation with MARK in place of those words.
    """
    before, found, after = marked.partition(MARK)
    differing = (at for at, (ours, theirs) in enumerate(zip(text, before, strict=False)) if ours != theirs)
    start, end = next(differing, len(before)), len(text) - len(after)
    if not found or not text.endswith(after):
        raise BadRecord(
            f"the chat template rewrites message {index + 1}, so its tokens cannot be told from the "
            "others. Set data.train_on: all, or give a plainer data.chat_template"
        )
    rest = text[end:].lstrip()
    marker = max(
        (token for token in tokenizer.all_special_tokens if rest.startswith(token)), key=len, default=""
    )
    return start, (len(text) - len(rest) + len(marker) if marker else end)
