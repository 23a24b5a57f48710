"""The manual's pages, taken apart into prose, fenced blocks and commands."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
_FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
_PROGRAM = re.compile(r"(\S*/)?(mpt|pip|python3?|pytest)|cd|\.ci/run|(scripts|benchmarks)/\S+")


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def commands(self):
        """Each as its words. In a `text` block, a line that starts with no known program is output."""
        found = []
        for line in re.split(r"\n|&&", self.text.replace("\\\n", " ")):
            line = re.sub(r"^\s*(\w*\$ )?(\w+=\S* )*", "", line)  # a prompt, and variables
            if line.strip() and (self.language == "sh" or _PROGRAM.fullmatch(line.split()[0])):
                found.append(shlex.split(line, comments=True))
        return [words for words in found if words]


def blocks(*languages):
    """With no languages, every block."""
    return [
        Block(page, text.count("\n", 0, match.start()) + 1, match[1], match[2])
        for page in PAGES
        for text in [page.read_text("utf-8")]
        for match in _FENCE.finditer(text)
        if not languages or match[1] in languages
    ]


def prose(page):
    return _FENCE.sub("", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
