"""`optimizer.name: muon`: torch's Muon for the hidden matrices, and its AdamW for everything else."""

from typing import Any

import torch
from torch import nn

MUON_OPTIONS = ("lr", "weight_decay", "momentum", "nesterov", "adjust_lr_fn")
ADAMW_OPTIONS = ("lr", "weight_decay", "betas", "eps")


def hidden_matrices(model: nn.Module) -> set[str]:
    """The 2-D weights other than embeddings and the output layer, which is taken to be the last one."""
    matrices = [(name, p) for name, p in model.named_parameters(remove_duplicate=False) if p.ndim == 2]
    tables = (each for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag))
    outer = {table.weight for table in tables} | {p for _, p in matrices[-1:]}
    # A bare parameter may be an embedding too, as in `pos_embed` and peft's `lora_embedding_A.default`.
    outer |= {p for name, p in matrices if "emb" in name.lower() and not name.endswith("weight")}
    return {name for name, p in matrices if p not in outer}


def build_muon(options: dict[str, Any], groups: list[dict[str, Any]]) -> list[torch.optim.Optimizer]:
    """Each group's "muon" says which of the two it goes to. `options` are the defaults of both."""
    optimizers: list[torch.optim.Optimizer] = []
    if hidden := _groups_for(groups, options, MUON_OPTIONS, muon=True):
        optimizers.append(torch.optim.Muon(hidden))
    if rest := _groups_for(groups, options, ADAMW_OPTIONS, muon=False):
        optimizers.append(torch.optim.AdamW(rest))
    return optimizers


def _groups_for(
    groups: list[dict[str, Any]], options: dict[str, Any], known: tuple[str, ...], muon: bool
) -> list[dict[str, Any]]:
    return [
        {key: value for key, value in (options | group).items() if key in ("params", *known)}
        for group in groups
        if group["muon"] == muon
    ]
