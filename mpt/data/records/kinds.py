"""The kinds of record that tasks learn from, and what the code that reads them shares."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

# The fields that each kind has, whatever the file's layout:
#   text: text                      image: image, label              tagged: tokens, tags
#   completion: prompt, completion  messages: messages, tools, ...
#   labelled: text, perhaps text_pair, and a label or a list of them
#   pairs: anchor, positive, and perhaps negative; or where there are several, also positives and negatives
#   preference: prompt, chosen, rejected, all as text or all as messages
#   tokens: input_ids, and counted, which says for each whether it is learnt
Kind = Literal[
    "text", "labelled", "completion", "messages", "preference", "pairs", "image", "tagged", "tokens"
]
Span = tuple[int, int]  # of characters
Message = dict[str, Any]
PICTURE = "\ue002mpt picture\ue003"  # holds a picture's place in a turn's text, in private-use characters


class BadRecord(Exception):
    """What is wrong with one record. Its reader adds the file and the line."""


class Omission(str):
    """A remark which says that a part of a record does not reach the model."""


@dataclass(slots=True)
class Example:
    text: str
    counted: list[Span] | None = None  # None: all of it
    label: str | None = None
    remarks: Sequence[str] = ()  # what to report of its record; each goes on from "3 of 10 records ..."
    pictures: Sequence[Path | bytes] = ()  # that the text shows, in order


def require_encodable(text: str) -> None:
    """JSON can spell half of a surrogate pair, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRecord(
            f"the text holds {text[error.start]!a}, which is half of a character. Remove it"
        ) from None
