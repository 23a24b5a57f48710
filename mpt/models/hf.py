"""Hugging Face models: causal language models and sequence classifiers."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from mpt.config import Config
from mpt.data.build import Data
from mpt.data.labels import given_names
from mpt.data.pretrained import Pretrained, require_extra
from mpt.data.source import spread
from mpt.errors import InputError
from mpt.models.lora import add_lora
from mpt.runs.events import Note
from mpt.runs.units import listed

ORIGIN = "origin.json"
LABELS_SCANNED = 2048


@dataclass
class HfModel:
    module: Any
    origin: dict[str, Any]
    pinned: bool
    notes: list[Note]
    assets: list[Any]


def auto_class(task: str) -> Any:
    import transformers

    if task == "causal-lm":
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForSequenceClassification


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' bars and load report, which every worker would print. Notes say what matters."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def load_hf(config: Config, data: Data, pretrained: Pretrained) -> HfModel:
    settings = config.model
    if settings.lora is not None:
        require_extra("peft", "model.lora")
    if "trust_remote_code" in settings.args or "revision" in settings.args:
        raise InputError(
            "model.args: revision and trust_remote_code are keys of `model` itself. Move them up."
        )
    task = data.task if data.task != "auto" else _task_of(data)
    if task == "causal-lm":
        _refuse_unless_causal(pretrained)
    args = (
        {"dtype": torch.float32}
        | settings.args
        | (_head_args(config, data) if task == "classification" else {})
    )
    with pretrained.loading(f"{task} model"), quietly():
        model, report = auto_class(task).from_pretrained(
            pretrained.name, **args, **pretrained.options, output_loading_info=True
        )
    if task == "classification":
        model.config.pad_token_id = pretrained.pad_id
    fresh = sorted({*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])})
    assets = [model.config, model.generation_config] if model.can_generate() else [model.config]
    with contextlib.suppress(InputError):  # a user who tokenizes may have none
        assets.append(pretrained.tokenizer)
    if settings.lora is not None:
        model = add_lora(model, settings.lora, task, fresh, pretrained.revision)
        assets.append(model.active_peft_config)
    origin = {
        "hf": pretrained.name,
        "revision": pretrained.revision,
        "task": task,
        "lora": settings.lora and settings.lora.model_dump(mode="json"),
        "adapter_only": settings.lora is not None,
        "trust_remote_code": pretrained.trust_remote_code,
    }
    pinned = settings.lora is not None and pretrained.revision is not None
    return HfModel(model.train(), origin, pinned, _notes(pretrained.name, fresh, task), assets)


def _labels(data: Data, count: int) -> Iterator[Any]:
    """One sample at a time, since a user's collate function need not pad beyond a micro-batch."""
    for index in spread(data.train.size or count, count):
        batch = data.train.fetch(index[None], 0)
        yield batch.get("labels") if isinstance(batch, Mapping) else None


def _task_of(data: Data) -> str:
    labels = next(_labels(data, 1))
    return "classification" if labels is not None and labels.ndim == 1 else "causal-lm"


def _head_args(config: Config, data: Data) -> dict[str, Any]:
    args, names = config.model.args, data.class_names
    head: dict[str, Any] = {"ignore_mismatched_sizes": True}
    if "id2label" in args:
        names = given_names(args["id2label"])
    if "num_labels" in args and args["num_labels"] != len(names or ()):
        if names is not None:
            raise InputError(
                f"model.args.num_labels is {args['num_labels']}, but there are {len(names)} classes. "
                "Remove it, or name every class in model.args.id2label."
            )
        return head
    if names is not None:
        return head | {"id2label": dict(enumerate(names)), "label2id": {n: i for i, n in enumerate(names)}}
    labels = [labels for labels in _labels(data, LABELS_SCANNED) if labels is not None]
    if not labels:
        return head
    if labels[0].is_floating_point():
        if config.loss is None and config.step is None:
            raise InputError(
                "the labels are floats. Set `loss` to mse, bce, or cross_entropy for probabilities."
            )
        return head | {"num_labels": labels[0].numel()}
    return head | {"num_labels": max(2, int(torch.cat(labels).max()) + 1)}


def _refuse_unless_causal(pretrained: Pretrained) -> None:
    """An encoder would load, see the very tokens it is to predict, and reach a loss of nothing."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    config = pretrained.config
    masked = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(
        config, "is_decoder", False
    )
    if masked or getattr(config, "is_encoder_decoder", False):
        raise InputError(
            f"model.hf: {pretrained.name} is a {config.model_type} model, not a causal language model. "
            "To train it as a classifier, give records of text and label."
        )


def _notes(name: str, fresh: list[str], task: str) -> list[Note]:
    if not fresh:
        return []
    only_head = task == "classification" and len(fresh) <= 6
    message = f"{name} has no weights of the right shape for {listed(fresh)}. They start from random values."
    return [Note(severity="info" if only_head else "warning", code="fresh-weights", message=message)]
