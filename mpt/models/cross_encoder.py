"""What sentence-transformers keeps beside a reranker: its activation and its default prompt."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mpt.data.pretrained import Pretrained
from mpt.models.pooling import ENCODING, SETTINGS, default_prompt, with_modules


@dataclass(frozen=True)
class CrossEncoder:
    files: dict[str, Any]  # the content of each

    @classmethod
    def read(cls, pretrained: Pretrained) -> "CrossEncoder | None":
        """Return None unless the model is a CrossEncoder that is one classifier and no more."""
        saved = with_modules(pretrained)
        if len(modules := saved.read_json("modules.json") or ()) != 1:
            return None
        if (encoding := saved.read_json(ENCODING) or {}).get("model_type") != "CrossEncoder":
            return None
        return cls({"modules.json": modules, ENCODING: encoding, SETTINGS: saved.read_json(SETTINGS) or {}})

    @property
    def default_prompt(self) -> str:
        return default_prompt(self.files[ENCODING])

    def without(self, setting: str) -> "CrossEncoder":
        return CrossEncoder(self.files | {ENCODING: self.files[ENCODING] | {setting: None}})

    def save_pretrained(self, folder: str) -> None:
        for name, content in self.files.items():
            Path(folder, name).write_text(json.dumps(content, indent=2))
