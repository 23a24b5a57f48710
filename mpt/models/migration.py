"""The model of a run of an earlier release: one with no model.json, or with a base that it kept packed."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from mpt.config import Config
from mpt.data.pretrained import read_origin
from mpt.data.source import Source
from mpt.models.builtin import sizes_from_data
from mpt.models.spec import CAUSAL_LM, SEQUENCE_CLASSIFIER, ModelSpec
from mpt.runs.folder import RunFolder

# What bitsandbytes adds to the state dict beside a layer's packed weight.
_SCALES = re.compile(r"\.(SCB|weight_format|weight\.((nested_)?(absmax|quant_map)|quant_state\..*))$")


def read_spec(
    run: RunFolder, config: Config, weights: dict[str, Tensor], images: Callable[[], Source] | None = None
) -> ModelSpec:
    """Read a run's spec, or work it out from its other files. A cnn's weights do not show its `images`."""
    if spec := ModelSpec.read(run):
        return spec
    if config.model.hf is not None:
        return _pretrained_spec(run)
    name = config.model.name
    if name == "gpt":
        sizes = {"vocabulary": len(weights["tokens.weight"]), "context": len(weights["positions.weight"])}
        return ModelSpec("causal-lm", args=sizes, max_length=config.data.max_length or sizes["context"])
    args: dict[str, Any] = {"outputs": len(weights["head.weight"])} if name else {}
    if name == "mlp":
        args["inputs"] = weights.get("body.0.weight", weights["head.weight"]).shape[1]
    if name == "cnn" and images is not None:
        args = sizes_from_data(config, [images()], None) | args
    report = json.loads(run.report.read_bytes()) if run.report.is_file() else {}
    if not report.get("tokens"):  # they are counted for text alone
        return ModelSpec("own-model", args=args)
    final = report["final"]
    return ModelSpec(
        "causal-lm" if "val_perplexity" in final or "val_loss" not in final else "classification"
    )


def has_packed_base(run: RunFolder) -> bool:
    """Return whether a run saved a bitsandbytes checkpoint's layers packed. They are read from the base."""
    file = run.pretrained / "config.json"
    if "hf" not in read_origin(run) or not file.is_file():
        return False
    settings = json.loads(file.read_bytes()).get("quantization_config") or {}
    return bool(settings.get("load_in_4bit") or settings.get("load_in_8bit"))


def without_packed(run: RunFolder | None, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return a run's tensors without any packed layers of its base."""
    if run is None or not has_packed_base(run):
        return weights
    return {
        name: tensor
        for name, tensor in weights.items()
        if not _SCALES.search(name) and tensor.dtype not in (torch.uint8, torch.int8)
    }


def unpacked_shapes(saved: Mapping[str, str], now: Mapping[str, str]) -> dict[str, str]:
    """Return a checkpoint's list of the model's shapes, with packed layers as the model now has them."""
    scales = {name for name in saved if _SCALES.search(name) and name not in now}
    packed = {_SCALES.sub(".weight", name) for name in scales} & now.keys()
    return {
        name: now[name] if name in packed else shape for name, shape in saved.items() if name not in scales
    }


def _pretrained_spec(run: RunFolder) -> ModelSpec:
    if (task := read_origin(run)["task"]) == "causal-lm":
        return ModelSpec(task, CAUSAL_LM)
    settings = json.loads((run.pretrained / "config.json").read_bytes())
    labels = {int(index): name for index, name in settings.get("id2label", {}).items()}
    args = {"ignore_mismatched_sizes": True, "pad_token_id": settings.get("pad_token_id")}
    names = [labels[index].removeprefix("LABEL_") for index in range(len(labels))]
    return ModelSpec(
        task, SEQUENCE_CLASSIFIER, args | ({"id2label": labels} if labels else {}), names or None
    )
