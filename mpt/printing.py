"""Making text safe to show: a name from a user's data may hold escape codes, and an error a credential."""

import re
import sys
from typing import Any, TextIO

from mpt.redaction import redact

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\udc80-\udc9f]")  # the last: such bytes in a file's name
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# What progress bars write: a return to the start of the line, or a move up and nothing else.
_REDRAW = re.compile(r"(\A(?:\x1b\[A)+\Z|\A\r|\r\Z|\r\n)")


def printable(text: str) -> str:
    r"""Return `text` without credentials, and with control characters spelt as in JSON, such as \u001b."""
    return escape_controls(redact(text))


def escape_controls(text: str) -> str:
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


class PrintableStream:
    """Stands in for `sys.stdout` or `sys.stderr`, so that no `print`, warning or traceback is missed."""

    def __init__(self, stream: TextIO) -> None:
        # rich writes to the file of this name, so a console keeps its own colours and cursor moves.
        self.rich_proxied_file = stream

    def write(self, text: str) -> int:
        # While rich draws a live display it takes this stream's place, and draws through it.
        if any(getattr(each, "rich_proxied_file", None) is self for each in (sys.stdout, sys.stderr)):
            return self.rich_proxied_file.write(redact(text))
        parts = _REDRAW.split(_COLOUR.sub("", text))
        parts[::2] = map(printable, parts[::2])
        self.rich_proxied_file.write("".join(parts))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.rich_proxied_file, name)
