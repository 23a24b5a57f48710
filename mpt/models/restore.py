"""A trained model, built again from its run folder."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mpt.checkpoint.tensors import read_tensors
from mpt.config import Config
from mpt.data.pretrained import Pretrained, quietly
from mpt.data.seeding import seed_like_a_script
from mpt.errors import InputError
from mpt.extras import require
from mpt.models.build import build_from_spec, build_own
from mpt.models.hf import LOADING, auto_class
from mpt.models.lora import restore_lora
from mpt.models.merge import merge_adapter
from mpt.models.quantize import round_layers
from mpt.models.spec import ModelSpec, read_origin
from mpt.runs.folder import RunFolder
from mpt.runs.saved_config import load_saved_config


def restore_own(run: RunFolder, config: Config, spec: ModelSpec, weights: dict[str, Tensor]) -> Any:
    """A built-in model or a target's, in fp32. A LoRA run's comes with its adapter unmerged."""
    seed_like_a_script(config.seed)
    model = build_own(config, spec).float()
    if config.model.lora is not None:
        require("peft", "hf", "loading an adapter")
        model, weights = restore_lora(model, run.pretrained), read_tensors(run.frozen) | weights
    _load(model, weights, whole=True, advice="Restore the model's code to what it was in training.")
    return model


def restore_model(run: RunFolder, weights: dict[str, Tensor]) -> Any:
    """The model of any run that has files for `from_pretrained`."""
    if "hf" in read_origin(run):
        return restore_hf(run, weights)
    spec = ModelSpec.read(run)
    assert spec is not None
    return restore_own(run, load_saved_config(run), spec, weights)


def merged_weights(run_dir: Path, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The `state_dict` of a target's model with its adapter folded in."""
    with quietly():
        merged = merge_adapter(restore_model(RunFolder(run_dir), weights))
    return {name: value for name, value in merged.state_dict().items() if isinstance(value, Tensor)}


def rebuild_untrained(run: RunFolder, config: Config, spec: ModelSpec) -> nn.Module:
    """The model that a run of `model.hf` started from."""
    origin = read_origin(run)
    base = Pretrained.find(config.model.hf or origin["hf"], origin["revision"], origin["trust_remote_code"])
    return _as_trained_on(build_from_spec(config, spec, base).module, config)


def restore_hf(run: RunFolder, weights: dict[str, Tensor]) -> Any:
    """The model in fp32. A LoRA run's comes with its adapter unmerged."""
    from transformers import AutoConfig

    origin, spec = read_origin(run), ModelSpec.read(run)
    assert spec is not None and spec.head is not None
    trust, loader = origin["trust_remote_code"], auto_class(spec.head)
    config = AutoConfig.from_pretrained(run.pretrained, trust_remote_code=trust)
    config.name_or_path = origin["hf"]
    from_hub = origin["lora"] and not run.frozen.is_file()
    if from_hub:
        base = Pretrained.find(origin["hf"], origin["revision"], trust)
        with base.loading("weights"), quietly():
            model = loader.from_pretrained(
                base.name, config=config, ignore_mismatched_sizes=True, **LOADING, **base.options
            )
    else:
        model = loader.from_config(config, dtype=torch.float32, trust_remote_code=trust)
    if (run.pretrained / "generation_config.json").is_file():
        model.generation_config = type(model.generation_config).from_pretrained(run.pretrained)
    if origin["lora"]:
        require("peft", "hf", "loading an adapter")
        model = restore_lora(model, run.pretrained, origin["revision"])
        weights = weights if from_hub else read_tensors(run.frozen) | weights
    _load(model, weights, not from_hub, advice="Use the versions of transformers and peft that trained it.")
    return _as_trained_on(model, load_saved_config(run)) if origin.get("quantize") else model


def _as_trained_on(model: nn.Module, config: Config) -> nn.Module:
    """An adapter that was trained on a quantized base has learnt to suit its rounding."""
    if config.model.quantize:
        round_layers(model, config.model.quantize, config.precision.fp32_modules)
    return model


def _load(model: nn.Module, weights: dict[str, Tensor], whole: bool, advice: str) -> None:
    own = {name: t for name, t in model.state_dict(keep_vars=True).items() if isinstance(t, Tensor)}
    given = {id(own[name]) for name in weights if name in own}
    faults = {
        **{n: "is missing" for n, t in own.items() if id(t) not in given and (whole or t.requires_grad)},
        **{n: "is unknown" for n in weights if n not in own},
        **{n: "has another shape" for n, t in weights.items() if n in own and own[n].shape != t.shape},
    }
    for name, fault in faults.items():
        raise InputError(f"the run's weights do not fit its model: {name} {fault}. {advice}")
    model.load_state_dict(weights, strict=False)
