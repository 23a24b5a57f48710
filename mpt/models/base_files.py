"""The files that a model keeps beside its weights, such as its processor's, for a run and its exports."""

import contextlib
import fnmatch
import shutil
from dataclasses import dataclass
from pathlib import Path

from mpt.data.pretrained import ADAPTER_CONFIG, ORIGIN, Pretrained, quietly
from mpt.errors import InputError

CLASS_NAMES = "class_names.json"  # beside an exported adapter, whose own config has no place for them
BASE_SETTINGS = "base_settings.json"  # beside it too: how its base was loaded, as in a run's origin
_KEPT = ("*.json", "*.txt", "*.model", "*.model.*", "*.spm", "*.codes", "*.tiktoken")
_LEGAL = ("LICEN[CS]E*", "NOTICE*", "USE_POLICY*")
# mpt writes these anew, or they describe weights and training that the run replaces.
_OUTDATED = (
    *("config.json", "generation_config.json", ADAPTER_CONFIG, ORIGIN, CLASS_NAMES, BASE_SETTINGS),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.json", "*.index.json", "params.json", "*quant*.json"),
    *("modules.json", "*sentence*.json", "trainer_state.json", "*_results.json"),
)
_LARGEST = 64 * 2**20  # bytes; anything larger is data or weights


@dataclass(frozen=True)
class BaseFiles:
    """Saved before a model's other assets, which replace the files that they have versions of."""

    base: Pretrained
    without: tuple[str, ...] = ()

    def save_pretrained(self, folder: str) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        kept = [*_KEPT, *_LEGAL, *(["*.py"] if self.base.trust_remote_code else [])]
        dropped = [*_OUTDATED, *self.without]
        for file in self._listed(kept, dropped):
            wanted = _matches(file.name, kept) and not _matches(file.name, dropped)
            if wanted and file.is_file() and file.stat().st_size <= _LARGEST:
                shutil.copyfile(file, Path(folder, file.name))

    def _listed(self, kept: list[str], dropped: list[str]) -> list[Path]:
        from huggingface_hub import snapshot_download

        base = self.base
        if not Path(base.files).is_dir():
            with contextlib.suppress(Exception), quietly():  # without the hub, what is cached must do
                patterns = {"allow_patterns": kept, "ignore_patterns": [*dropped, "*/*"]}
                snapshot_download(base.name, revision=base.revision, **patterns, **base.hub)
        with contextlib.suppress(InputError):  # a target's model may name a place that is not there
            if config := base.file("config.json"):
                return sorted(config.parent.iterdir())
        return []


def _matches(name: str, globs: list[str]) -> bool:
    return not name.startswith(".") and any(fnmatch.fnmatchcase(name, glob) for glob in globs)
