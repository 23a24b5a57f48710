"""Saving a transformers model as `save_pretrained` would, with only a few of its tensors in memory."""

import collections
import functools
import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mpt.checkpoint.durable import synced_file
from mpt.checkpoint.tensors import LazyTensor, encode
from mpt.data.progress import ProgressBar
from mpt.models.merge import LastGroup, cast_lazily

SHARD_BYTES = 5 * 10**9


def save_sharded(
    model: Any,
    weights: dict[str, LazyTensor],
    out: Path,
    dtype: torch.dtype,
    unloaded: dict[str, LazyTensor] | None = None,
) -> None:
    """Write the model's config, `weights` in place of its `state_dict`, and any `unloaded` by their names."""
    from huggingface_hub import split_state_dict_into_shards_factory

    model.save_pretrained(str(out), state_dict={})  # its configs, and any code of its own
    _set_dtype(model.config, dtype)
    model.config.save_pretrained(str(out))
    own = model.state_dict(keep_vars=True)
    tied = {name for name, source in model.all_tied_weights_keys.items() if own.get(name) is own.get(source)}
    left_out = tied | set(model._keys_to_ignore_on_save or ())
    weights = {name: lazy for name, lazy in weights.items() if name not in left_out}
    weights = _as_published(model, cast_lazily(weights, dtype)) | cast_lazily(unloaded or {}, dtype)
    split = split_state_dict_into_shards_factory(
        weights,
        get_storage_size=_size,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    bar = ProgressBar("Writing the weights", split.metadata["total_size"])
    for name, held in split.filename_to_tensors.items():
        with synced_file(out / name) as file:
            for piece in encode({key: weights[key] for key in held}):
                bar.advance(file.write(piece))
    bar.finish()
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (out / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _size(lazy: LazyTensor) -> int:
    return lazy.shape.numel() * lazy.dtype.itemsize


def _set_dtype(config: Any, dtype: torch.dtype) -> None:
    config.dtype = dtype
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            _set_dtype(part, dtype)


def _as_published(model: Any, weights: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Undo the renaming, stacking and splitting that transformers does to a checkpoint as it loads it.

    A trial on the meta device gives the names and shapes, and shows which tensors must be converted together.
    """
    from transformers.core_model_loading import revert_weight_conversion

    empty = {name: torch.empty(w.shape, dtype=w.dtype, device="meta") for name, w in weights.items()}
    whole = revert_weight_conversion(model, dict(empty))
    new_names = {id(tensor): name for name, tensor in whole.items()}

    def trial(group: tuple[str, ...]) -> dict[str, Tensor]:
        return revert_weight_conversion(model, {name: empty[name] for name in group})

    def converts_alone(name: str) -> bool:
        try:
            return all(whole[key].shape == tensor.shape for key, tensor in trial((name,)).items())
        except Exception:  # each conversion fails in its own way when a part is missing
            return False

    converted = LastGroup(
        lambda group: revert_weight_conversion(model, {n: weights[n].load() for n in group})
    )
    groups = collections.defaultdict(list)
    for name, tensor in empty.items():
        alone = id(tensor) in new_names or converts_alone(name)
        groups[name if alone else _block_of(name)].append(name)
    published = {}
    for group in map(tuple, groups.values()):
        if renamed := new_names.get(id(empty[group[0]])):
            published[renamed] = weights[group[0]]
            continue
        for name, tensor in trial(group).items():
            published[name] = LazyTensor(
                tensor.shape, tensor.dtype, functools.partial(converted.take, group, name)
            )
    return published


def _block_of(name: str) -> str:
    return found[0] if (found := re.match(r".*?\.\d+\.", name)) else ""
