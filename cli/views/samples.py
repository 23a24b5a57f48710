"""The samples that `mpt check` shows, with the tokens that count in the loss marked."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.text import Text

from mpt.runs.events import Sampled, SamplePart
from mpt_cli.views.terminal import facts, heading, text

OPENING, CLOSING = "[[", "]]"  # colour alone would be lost in a pipe
PIECE_CHARACTERS = 800


def sample_sections(samples: Sequence[Sampled]) -> Iterator[RenderableType]:
    for sample in samples:
        marked = any(counted for part in sample.parts for _, counted in part.pieces)
        legend = f"; {OPENING}these tokens{CLOSING} count in the loss" if marked else ""
        yield heading(f"Sample {sample.index}, as the model gets it{legend}")
        yield facts((part.name, _part(part)) for part in sample.parts)


def _part(part: SamplePart) -> Text:
    shown = text(f"{part.summary}\n" if part.pieces else part.summary)
    for piece, counted in part.pieces:
        if len(piece) > PIECE_CHARACTERS + 50:
            half = PIECE_CHARACTERS // 2
            piece = f"{piece[:half]} ... {len(piece) - 2 * half:,} more characters ... {piece[-half:]}"
        shown += text(f"{OPENING}{piece}{CLOSING}", "green") if counted else text(piece)
    return shown
