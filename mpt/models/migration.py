"""Describing the model of a run of release 0.1, which saved no model.json."""

import json
from collections.abc import Callable
from typing import Any

from torch import Tensor

from mpt.config import Config
from mpt.data.pretrained import read_origin
from mpt.data.source import Source
from mpt.models.builtin import sizes_from_data
from mpt.models.spec import CAUSAL_LM, SEQUENCE_CLASSIFIER, ModelSpec
from mpt.runs.folder import RunFolder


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
