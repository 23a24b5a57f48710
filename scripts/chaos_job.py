"""The user's code of chaos.py's runs. It fails where the file `failure.json` beside it says."""

import errno
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch import nn

ORDER = Path(__file__).with_name("failure.json")
reached = {"step": 0}


class Block(nn.Module):
    """A frozen layer with a trained one beside it, as in LoRA."""

    def __init__(self) -> None:
        super().__init__()
        self.frozen, self.trained = nn.Linear(16, 16).requires_grad_(False), nn.Linear(16, 16)
        self.dropout = nn.Dropout(0.2)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.dropout((self.frozen(hidden) + self.trained(hidden)).tanh())


class Net(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.stem, self.blocks, self.head = (
            nn.Linear(4, 16),
            nn.Sequential(Block(), Block()),
            nn.Linear(16, 1),
        )
        self.visits = nn.Embedding.from_pretrained(torch.zeros(size, 1), freeze=False)

    def forward(self, inputs: torch.Tensor, indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.head(self.blocks(self.stem(inputs))), self.visits(indices)


def samples(size: int) -> torch.utils.data.TensorDataset:
    inputs = torch.randn(size, 4, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(inputs, torch.arange(size))


def step(model: Net, batch: list[torch.Tensor]) -> torch.Tensor:
    inputs, indices = batch
    time.sleep(0.001 * len(indices))
    outputs, visits = model(inputs, indices)
    return (outputs - inputs[:, :1].sin()).square().mean() - visits.mean()


def schedule(step: int, total_steps: int, steps_per_epoch: int) -> float:
    reached["step"] = step + 1
    return 3.0 ** (step // steps_per_epoch)


def eval_step(model: Net, batch: list[torch.Tensor]) -> torch.Tensor:
    fail_if_ordered("validation")
    return step(model, batch)


def metrics(sums: dict[str, torch.Tensor]) -> dict[str, float]:
    fail_if_ordered("metrics")
    return {}


def preview(model: Net, folder: Path, step: int) -> None:
    fail_if_ordered("preview")


def fail_if_ordered(place: str) -> None:
    if not ORDER.exists() or (order := json.loads(ORDER.read_text()))["place"] != place:
        return
    if reached["step"] < order["step"] or os.environ.get("RANK", "0") != order["rank"]:
        return
    if order["spared"]:
        ORDER.write_text(json.dumps(order | {"spared": order["spared"] - 1}))
        return
    ORDER.unlink()
    if order["how"] == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if order["how"] == "memory":
        torch.empty(2**60, dtype=torch.uint8)
    raise OSError(errno.EIO, "as ordered")


def fail_in_file_operations(place: str, folder: str) -> None:
    """Count each write, link or rename under a folder of this name as a visit to `place`."""

    def audit(event: str, arguments: tuple) -> None:
        writes = event in ("os.rename", "os.link") or (event == "open" and arguments[2] & os.O_WRONLY)
        if writes and f"{folder}/" in str(arguments[0]):
            fail_if_ordered(place)

    sys.addaudithook(audit)


if __name__ == "__main__":  # `mpt`, with failures in its export
    from mpt_cli.main import main

    fail_in_file_operations("export", "exported")
    main()
elif os.environ.get("RANK") == "0":
    fail_in_file_operations("saving", "checkpoints")
