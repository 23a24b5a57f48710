"""The files that a user's `preview` wrote, ready to go inside the HTML report."""

import base64
import mimetypes
from dataclasses import dataclass
from pathlib import Path

from mpt.runs.run import Run

_BUDGET_BYTES = 600_000  # a third more in base64, so that the report stays under 2 MB
_TEXT_BYTES = 8_000
_IMAGES = {"image/png", "image/jpeg", "image/gif", "image/webp", "image/svg+xml"}
_TEXTS = {".txt", ".md", ".json", ".jsonl", ".csv", ".log"}
_MOST_STEPS, _MOST_FILES = 8, 32


@dataclass(frozen=True)
class Preview:
    """An image, a text, or only the name of a file that is neither or does not fit."""

    path: str
    image: str | None = None
    text: str | None = None


def load_previews(run: Run) -> dict[int, list[Preview]]:
    """By step, the newest first."""
    root = run.folder.path.resolve()
    budget = _BUDGET_BYTES
    previews: dict[int, list[Preview]] = {}
    for event in run.previews[:: -max(1, -(-len(run.previews) // _MOST_STEPS))]:
        for name in event.files[:_MOST_FILES]:
            path = (root / name).resolve()
            # A report gets passed around, so nothing from outside the run goes into it.
            if path.is_relative_to(root) and path.is_file():
                preview, size = _load(name, path, budget)
                previews.setdefault(event.step, []).append(preview)
                budget -= size
    return previews


def _load(name: str, path: Path, budget: int) -> tuple[Preview, int]:
    kind, size = mimetypes.guess_type(path.name)[0], path.stat().st_size
    if kind in _IMAGES and size <= budget:
        return Preview(name, image=f"data:{kind};base64,{base64.b64encode(path.read_bytes()).decode()}"), size
    if path.suffix.lower() in _TEXTS and min(size, _TEXT_BYTES) <= budget:
        with path.open("rb") as file:
            text = file.read(_TEXT_BYTES).decode("utf-8-sig", errors="replace")
        return Preview(name, text=text + ("…" if size > _TEXT_BYTES else "")), min(size, _TEXT_BYTES)
    return Preview(name), 0
