"""A short fine-tune on two unequal workers, the plain loop to compare it with, and its export."""

import pytest
import torch

from mpt.checkpoint.weights import load_weights
from mpt.models.hf_export import export_pretrained
from tests.support.tiny_hf import write_records

UNEQUAL = {"workers": [{"device": "cpu"}, {"device": "cpu", "slowdown": 2, "micro_batch_size": 2}]}
STEPS, BATCH, LR = 4, 6, 5e-3
IN_FULL_AND_WITH_LORA = pytest.mark.parametrize("lora", [None, {"rank": 2, "alpha": 8}], ids=["full", "lora"])


def job(model, train, val, **data):
    return {
        "model": model,
        "data": {"train": train, "val": val, "shuffle": False, **data},
        "optimizer": {"lr": LR, "weight_decay": 0},
        "train": {"steps": STEPS, "batch_size": BATCH},
        "precision": {"mode": "fp32"},
        "distributed": UNEQUAL,
    }


def records_job(folder, model, train, val, **data):
    files = write_records(folder / "train.jsonl", train), write_records(folder / "val.jsonl", val)
    return job(model, *files, **data)


def plain_losses(model, loss_of, samples, steps=STEPS, lr=LR):
    """`loss_of(some samples)` at each step of AdamW."""
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr, weight_decay=0), []
    for step in range(steps):
        optimizer.zero_grad()
        loss = loss_of(samples[step * BATCH : (step + 1) * BATCH])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def export(run, out, merge=False):
    export_pretrained(run.folder, load_weights(run.folder), out, torch.float32, merge)
    return str(out)
