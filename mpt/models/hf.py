"""Loading a Hugging Face model with the head that its task asks for."""

import contextlib
from typing import Any

import torch

from mpt.config import ModelConfig
from mpt.data.pretrained import Pretrained, quietly
from mpt.errors import InputError
from mpt.extras import require
from mpt.models.lora import add_lora
from mpt.models.spec import BuiltModel, Head, ModelSpec
from mpt.models.stored_dtypes import StoredWeights, initialize_in_fp32
from mpt.runs.events import Note
from mpt.runs.units import listed

# Unasked, transformers would download kernels on a GPU and swap them in for layers that mpt has checked.
LOADING = {"dtype": torch.float32, "use_kernels": False}


def auto_class(head: Head) -> Any:
    import transformers

    return getattr(transformers, head.auto_class)


def load_hf(
    settings: ModelConfig, spec: ModelSpec, pretrained: Pretrained, as_stored: bool = False
) -> BuiltModel:
    """The weights are fp32, or with `as_stored` in the type of their files, which are then only mapped."""
    assert spec.head is not None
    adapted = settings.lora is not None
    if adapted:
        require("peft", "hf", "model.lora")
    if settings.quantize:
        require("bitsandbytes", "bitsandbytes", "model.quantize")
    if "trust_remote_code" in settings.args or "revision" in settings.args:
        raise InputError(
            "model.args: revision and trust_remote_code are keys of `model` itself. Move them up."
        )
    args, generator_state = LOADING | settings.args | spec.args, torch.get_rng_state()
    with pretrained.loading(f"{spec.task} model"), quietly():
        if stored := StoredWeights(pretrained, args) if as_stored else None:
            args["dtype"] = stored.dtype
        model, report = auto_class(spec.head).from_pretrained(
            pretrained.name, **args, **pretrained.options, output_loading_info=True
        )
        if stored:
            initialize_in_fp32(model, generator_state)
    fresh = sorted({*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])})
    notes = stored.undo_rounding(model, report["unexpected_keys"]) if stored else []
    assets = [model.config, model.generation_config] if model.can_generate() else [model.config]
    with contextlib.suppress(InputError):  # a user who tokenizes may have none
        assets.append(pretrained.tokenizer)
    if settings.lora is not None:
        model = add_lora(model, settings.lora, spec.head.peft_type, fresh, pretrained.revision)
        assets.append(model.active_peft_config)
    origin = {
        "hf": pretrained.name,
        "revision": pretrained.revision,
        "task": spec.task,
        "lora": settings.lora and settings.lora.model_dump(mode="json"),
        "quantize": settings.quantize,
        "adapter_only": adapted,
        "trust_remote_code": pretrained.trust_remote_code,
    }
    pinned = adapted and pretrained.revision is not None
    notes += _fresh_notes(pretrained.name, fresh, spec.head)
    return BuiltModel(model.train(), spec, origin, pinned, adapted, notes, assets)


def _fresh_notes(name: str, fresh: list[str], head: Head) -> list[Note]:
    if not fresh:
        return []
    only_head = head.new and len(fresh) <= 6
    message = f"{name} has no weights of the right shape for {listed(fresh)}. They start from random values."
    return [Note(severity="info" if only_head else "warning", code="fresh-weights", message=message)]
