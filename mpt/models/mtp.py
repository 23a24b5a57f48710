"""A base's head for multi-token prediction, which transformers does not load and an export still needs.

It only drafts tokens that the model then checks, so it is carried over untrained.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mpt.checkpoint.tensors import read_tensors, write_tensors
from mpt.data.pretrained import Pretrained
from mpt.models.stored_dtypes import weight_files

MTP_FILE = "mtp.safetensors"
_LAYER_COUNTS = ("num_mtp_layers", "num_nextn_predict_layers", "mtp_num_hidden_layers")


@dataclass(frozen=True)
class MtpHead:
    """Saves the head with a run, if the base has one that still fits the model."""

    base: Pretrained
    model: Any
    args: dict[str, Any]

    def save_pretrained(self, folder: str) -> None:
        ignored, published = self.model._keys_to_ignore_on_load_unexpected, self.base.published
        given, now = published.config.get_text_config(), self.model.config.get_text_config()
        if not ignored or not any(getattr(given, key, None) for key in _LAYER_COUNTS):
            return
        is_quantized = getattr(published.config, "quantization_config", None)
        if is_quantized or given.num_hidden_layers != now.num_hidden_layers:
            return
        head = {
            name: tensor
            for file in weight_files(published, self.args)
            for name, tensor in read_tensors(file).items()
            if _is_mtp(name, self.model) and any(re.search(pattern, name) for pattern in ignored)
        }
        has_table = any(given.vocab_size in tensor.shape for tensor in head.values())
        if head and not (has_table and given.vocab_size != now.vocab_size):
            write_tensors(Path(folder, MTP_FILE), head)


def declare_no_head(model: Any, out: Path) -> None:
    """Make the config in `out` promise no head, unless the model's own code holds one."""
    if any(re.search(r"(^|\.)mtp", name) for name, _ in model.named_parameters()):
        return

    def without(settings: dict[str, Any]) -> dict[str, Any]:
        return settings | {key: 0 for key in _LAYER_COUNTS if settings.get(key)}

    file = out / "config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes(), object_hook=without), indent=2) + "\n")


def _is_mtp(name: str, model: Any) -> bool:
    """The head has a name of its own, or is stored as a block after the last."""
    block = re.search(r"\blayers\.(\d+)\.", name)
    return "mtp" in name or bool(block and int(block[1]) >= model.config.get_text_config().num_hidden_layers)
