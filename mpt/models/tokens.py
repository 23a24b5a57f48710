"""Rows of the embedding and the head for new tokens: where they start, and training them alone under LoRA."""

import fnmatch
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpt.data.pretrained import quietly
from mpt.errors import InputError
from mpt.models.mapped import release_pages

# For each new token's id, the ids whose mean its rows start from. An empty list stands for all.
TokenRows = Mapping[str, Sequence[int]]
_PART = 4096  # rows, which are read at once


def plan_rows(model: Any, tokenizer: Any, new: Collection[int], least_size: int = 0) -> dict[str, list[int]]:
    """Return where the rows of these ids start, and any others that the model's tables lack below them.

    A token starts from the mean of the pieces that spelt it before, so that it is like them from the first.
    """
    size = len(model.get_input_embeddings().weight)
    ids = {*new, *range(size, max(least_size, max(new, default=0) + 1))}
    rows = {}
    for index in sorted(ids):
        text = tokenizer.convert_ids_to_tokens(index) or ""
        pieces = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        rows[str(index)] = [each for each in pieces if each < size and each not in ids]
    return rows


@torch.no_grad()
def start_rows(model: Any, rows: TokenRows) -> None:
    """Grow the embedding and the head to hold these rows, and give the rows their first values."""
    if not rows:
        return
    size, needed = len(model.get_input_embeddings().weight), max(map(int, rows)) + 1
    if needed > size:
        with torch.random.fork_rng(devices=[]), quietly():
            model.resize_token_embeddings(needed, mean_resizing=False)
    for table in (each for each in table_weights(model) if not each.is_meta):
        overall = None
        if not all(rows.values()):
            overall = sum(part.double().sum(0) for part in table[:size].split(_PART)) / size
        for index, pieces in rows.items():
            mean: Any = table[list(pieces)].double().mean(0) if pieces else overall
            # Both half types hold these values, so they are the same in whatever type the model is loaded.
            table[int(index)] = mean.bfloat16().half()


@torch.no_grad()
def is_untrained(model: Any, index: int) -> bool:
    """Return whether pretraining never saw a token. Its rows have then decayed, or moved as others' did."""
    for layer in _tables(model).values():
        if layer.weight.is_meta:
            return False
        row, norms, nearest = layer.weight[index].float(), [], []
        for part in layer.weight.split(_PART):
            norms.append(part.float().norm(dim=1))
            nearest.append((part.float() - row).norm(dim=1))
        release_pages([layer.weight])
        typical = torch.cat(norms).median()
        if row.norm() < 0.01 * typical or torch.cat(nearest).kthvalue(2).values < 0.05 * row.norm():
            return True
    return False


def trainable_indices(
    model: Any, ids: Sequence[int], whole: Collection[str], targets: Collection[str], earlier: Any
) -> Any:
    """Return peft's `trainable_token_indices` for these ids, after those of the adapter to start from.

    Tables in `whole` train in full. `targets` are the names that get a low-rank adapter.
    """
    if not ids:
        return earlier
    tables = _tables(model)
    embedding = next(iter(tables))
    found = dict(earlier) if isinstance(earlier, dict) else {embedding: earlier} if earlier else {}
    in_full = [name for name in tables if _is_among(name, whole)]
    adapted = [name for name in tables if _is_among(name, targets)]
    tied = len({layer.weight for layer in tables.values()}) < len(tables)
    if adapted or (tied and len(in_full) == 1):
        raise InputError(
            f"model.new_tokens: the new rows cannot train beside the adapter on {(adapted or in_full)[0]}. "
            f"Leave that layer out of model.lora, or name {' and '.join(tables)} in its modules_to_save."
        )
    for name in [embedding] if tied else tables:  # peft ties a tied head's rows itself
        if name not in in_full:
            key = next((key for key in found if _is_among(name, [key])), name)
            found[key] = list(dict.fromkeys([*found.get(key, ()), *ids]))
    return found or None


def table_weights(model: Any) -> set[Tensor]:
    """Return the parameters that have a row for each token, under any adapter."""
    layers = _tables(model).values()
    return {p for layer in layers for name, p in layer.named_parameters() if "lora_" not in name}


def reaches_tables(model: Any, names: Collection[str]) -> bool:
    """Return whether any of these names of modules is the embedding's or the head's."""
    return any(_is_among(name, names) for name in _tables(model))


def prepare_token_layers(model: nn.Module) -> None:
    """Make peft's layers of trainable rows cheap to run, and fit to be cut into stages."""
    for layer in _token_layers(model):
        ((name, ids),) = layer.token_indices.items()
        # A tied head shares the embedding's container, which a stage that skips either would drop.
        layer.trainable_tokens_delta = nn.ParameterDict({name: layer.trainable_tokens_delta[name]})
        layer.trainable_tokens_original[name] = torch.empty(0)  # only for unmerging, and maybe on `meta`
        layer.register_buffer("row_ids", torch.tensor(ids), persistent=False)
        layer.forward = functools.partial(_with_rows, layer)


def reset_token_layers(model: nn.Module) -> None:
    """Give the trainable rows the values that the base has for them."""
    for layer in _token_layers(model):
        for rows in layer.trainable_tokens_delta.values():
            rows.data = layer.base_layer.weight[layer.row_ids].detach().to(rows)


def _token_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if "trainable_tokens_delta" in module._modules]


def _with_rows(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Run the table with its trainable rows. peft would copy all of it, and make a gradient of that size."""
    base, (rows,) = layer.base_layer, layer.trainable_tokens_delta.values()
    output = base(x, *args, **kwargs)
    if layer.disable_adapters or layer.merged:
        return output
    if not isinstance(base, nn.Embedding):
        logits = F.linear(x, rows.to(x.dtype), None if base.bias is None else base.bias[layer.row_ids])
        return output.index_copy(-1, layer.row_ids, logits.to(output.dtype))
    matches = x[..., None] == layer.row_ids
    own = F.embedding(matches.int().argmax(-1), rows).to(output.dtype)
    if (scale := layer._get_embed_scale()) is not None:
        own = own * scale.to(own.dtype)
    return torch.where(matches.any(-1, keepdim=True), own, output)


def _tables(model: Any) -> dict[str, Any]:
    """Return by name the embedding, and then the head if the model has one."""
    names = {module: name for name, module in model.named_modules()}
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    return {names[layer]: layer for layer in layers if layer is not None}


def _is_among(name: str, endings: Collection[str]) -> bool:
    return any(fnmatch.fnmatchcase(f".{name}", f"*.{ending}") for ending in endings)
