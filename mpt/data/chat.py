"""Conversations through a chat template, and where the assistant's turns lie in the result."""

from typing import Any

from mpt.data.records import BadRecord, Example, Message, Span


def render_chat(tokenizer: Any, messages: list[Message]) -> Example:
    if not messages:
        return Example("")

    def render(count: int, invite: bool = False) -> str:
        try:
            return tokenizer.apply_chat_template(
                messages[:count], tokenize=False, add_generation_prompt=invite
            )
        except Exception as error:
            raise BadRecord(f"the chat template refuses this conversation: {error}") from None

    text = render(len(messages))
    spans: list[Span] = []
    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        if index > 0:
            before, through = render(index, invite=True), render(index + 1)
            if through.startswith(before) and text.startswith(through):
                spans.append((len(before), len(through)))
                continue
        spans.append(_search(tokenizer, text, messages[: index + 1]))
    return Example(text, spans)


def _search(tokenizer: Any, text: str, messages: list[Message]) -> Span:
    """The last message's words and end marker, for templates that rewrite earlier turns as they go."""
    start = end = 0
    for message in messages:
        content = (message.get("content") or "").strip()
        start = text.find(content, end)
        end = start + len(content) if start >= 0 else end
    if start < 0:
        raise BadRecord(
            f"the chat template rewrites message {len(messages)}, so its tokens cannot be told from the "
            "others. Set data.train_on: all, or give a plainer data.chat_template"
        )
    rest = text[end:].lstrip()
    marker = max(
        (token for token in tokenizer.all_special_tokens if rest.startswith(token)), key=len, default=""
    )
    return start, (len(text) - len(rest) + len(marker) if marker else end)
