"""How an embedding model turns its tokens' states into one vector, as sentence-transformers stores that."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mpt.data.pretrained import Pretrained
from mpt.errors import InputError

SETTINGS = "sentence_bert_config.json"
ENCODING = "config_sentence_transformers.json"
# Each mode's flag in the older files, which every release of sentence-transformers reads.
FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


def default_prompt(encoding: dict[str, Any]) -> str:
    return (encoding.get("prompts") or {}).get(encoding.get("default_prompt_name")) or ""


def with_modules(pretrained: Pretrained) -> Pretrained:
    """Return the model, or its adapter if sentence-transformers has saved its files there."""
    adapter = pretrained.adapter if pretrained.folder is None else None
    return adapter if adapter and adapter.file("modules.json") else pretrained


@dataclass(frozen=True)
class Pooling:
    mode: str
    normalize: bool
    width: int
    max_length: int | None = None
    lower_case: bool = False
    encoding: dict[str, Any] = field(default_factory=dict)  # the model's own ENCODING file
    include_prompt: bool = True  # whether the prompt's tokens are pooled too

    @classmethod
    def read(cls, pretrained: Pretrained) -> "Pooling | None":
        """The pooling of a sentence-transformers model; None for any other."""
        config, pretrained = pretrained.config, with_modules(pretrained)
        if (modules := pretrained.read_json("modules.json")) is None:
            return None
        paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
        pooling = pretrained.read_json(f"{paths['Pooling']}/config.json") if "Pooling" in paths else None
        modes = (pooling or {}).get("pooling_mode") or [m for m, f in FLAGS.items() if (pooling or {}).get(f)]
        modes = [modes] if isinstance(modes, str) else modes
        others = sorted(set(paths) - {"Transformer", "Pooling", "Normalize"})
        if others or len(modes) != 1 or modes[0] not in FLAGS:
            unusual = f"a {others[0]} module" if others else f"the pooling {modes}"
            raise InputError(
                f"model.hf: {pretrained.name} has {unusual}, and the embedding task takes a transformer with "
                "one pooling. Return a SentenceTransformer from model.target, with `step` and `batch_loss`."
            )
        settings = pretrained.read_json(SETTINGS) or {}
        if "message" in settings.get("modality_config", ()):
            raise InputError(
                f"model.hf: sentence-transformers gives {pretrained.name} its texts through a chat template, "
                f'and mpt does not. To train on plain texts, remove "message" from its {SETTINGS}.'
            )
        return cls(
            modes[0],
            "Normalize" in paths,
            config.get_text_config().hidden_size,
            settings.get("max_seq_length"),
            settings.get("do_lower_case", False),
            pretrained.read_json(ENCODING) or {},
            (pooling or {}).get("include_prompt", True),
        )

    @property
    def default_prompt(self) -> str:
        return default_prompt(self.encoding)

    @property
    def truncate_dim(self) -> int | None:
        """How many of a vector's first values the model hands out. All of them train."""
        return self.encoding.get("truncate_dim")

    def prepared(self, text: str) -> str:
        """Return the text as the tokenizer gets it: after the default prompt, unless it has a prompt."""
        if prompt := self.default_prompt:
            # Only the default prompt's length is known to a pooling that leaves the prompt out.
            known = filter(None, self.encoding["prompts"].values()) if self.include_prompt else [prompt]
            text = text if text.startswith(tuple(known)) else prompt + text
        return text.lower() if self.lower_case else text

    def __call__(self, states: Tensor, attention_mask: Tensor, prompt_tokens: int = 0) -> Tensor:
        """One fp32 vector for each row of `states`, which is padded on the right."""
        states, mask = states.float(), attention_mask[..., None].float()
        places = mask.cumsum(1)
        if not self.include_prompt:  # a row keeps its last token, even if the text has joined the prompt's
            mask = mask * (places > (places[:, -1:] - 1).clamp(max=prompt_tokens))
        if self.mode == "cls":
            vectors = states[torch.arange(len(states), device=states.device), mask[..., 0].argmax(1)]
        elif self.mode == "lasttoken":
            vectors = states[torch.arange(len(states), device=states.device), attention_mask.sum(1) - 1]
        elif self.mode == "max":
            vectors = states.masked_fill(mask == 0, -torch.inf).amax(1)
        else:
            weights = places * mask if self.mode == "weightedmean" else mask
            total = weights.sum(1)
            vectors = (states * weights).sum(1) / (
                total.sqrt() if self.mode == "mean_sqrt_len_tokens" else total
            )
        return F.normalize(vectors) if self.normalize else vectors

    def save_pretrained(self, folder: str) -> None:
        paths = {"Transformer": "", "Pooling": "1_Pooling"} | (
            {"Normalize": "2_Normalize"} if self.normalize else {}
        )
        flags = {flag: mode == self.mode for mode, flag in FLAGS.items()}
        flags |= {} if self.include_prompt else {"include_prompt": False}
        files = {
            "modules.json": [
                {
                    "idx": index,
                    "name": str(index),
                    "path": path,
                    "type": f"sentence_transformers.models.{name}",
                }
                for index, (name, path) in enumerate(paths.items())
            ],
            "1_Pooling/config.json": {"word_embedding_dimension": self.width, **flags},
            SETTINGS: {"max_seq_length": self.max_length, "do_lower_case": self.lower_case},
            ENCODING: self.encoding or {"similarity_fn_name": "cosine"},
        }
        Path(folder, "1_Pooling").mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            Path(folder, name).write_text(json.dumps(content, indent=2))
