"""A built-in model or the user's own, with its adapter and the files that an export needs."""

import contextlib
from typing import Any

from torch import nn

from mpt.checkpoint.weights import load_weights
from mpt.config import ModelConfig
from mpt.data.pretrained import Pretrained
from mpt.errors import InputError
from mpt.extras import require
from mpt.models.init_from import start_from
from mpt.models.lora import add_lora, is_transformers_model
from mpt.models.spec import BuiltModel, ModelSpec
from mpt.runs.events import Note
from mpt.runs.folder import RunFolder


def finish_own(module: nn.Module, settings: ModelConfig, spec: ModelSpec) -> BuiltModel:
    built = BuiltModel(module, spec)
    if is_transformers_model(module):
        built.assets = _transformers_assets(module)
        if spec.max_length is not None:
            message = (
                "model.target gets text as bytes, not as the tokens of its own tokenizer. "
                "Name the model in model.hf, or tokenize in a Dataset of your own."
            )
            built.notes.append(Note(severity="warning", code="bytes-for-transformers", message=message))
    if settings.lora is None:
        return built
    require("peft", "hf", "model.lora")
    if settings.init_from is not None and starts_base(settings):
        built.notes += start_from(module, settings.init_from, adapter_only=False)[1]
    adapted = built.module = add_lora(module, settings.lora, None, [], None)
    if settings.init_from is not None and not starts_base(settings):
        # An earlier run's adapter belongs on that run's base, which the target alone may not give.
        with contextlib.suppress(InputError):
            start_from(adapted, RunFolder(settings.init_from).frozen, adapter_only=False)
    built.origin, built.adapter_only = {"lora": settings.lora.model_dump(mode="json")}, True
    built.assets.append(adapted.active_peft_config)
    return built


def starts_base(settings: ModelConfig) -> bool:
    """Whether `model.init_from` holds the weights that go under a target's new adapter."""
    if settings.target is None or settings.lora is None or settings.init_from is None:
        return False
    return not settings.init_from.exists() or not any(".lora_" in n for n in load_weights(settings.init_from))


def _transformers_assets(model: Any) -> list[Any]:
    assets = [model.config, model.generation_config] if model.can_generate() else [model.config]
    if model.name_or_path:
        origin = Pretrained(model.name_or_path, getattr(model.config, "_commit_hash", None), False)
        for part in ("tokenizer", "image_processor"):
            with contextlib.suppress(InputError):  # a model has one or the other, or neither
                assets.append(getattr(origin, part))
    return assets
