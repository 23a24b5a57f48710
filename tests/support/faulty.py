"""A user's tiny job that misbehaves to order. `Project` copies this file beside its config.

Orders are carried out in the schedule, the one piece of users' code that is told the step.
"""

import ctypes
import json
import os
import resource
import signal
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset


def net(width=8, dropout=0.0):
    model = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, 3))
    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5, generator=generator)
    return model


def samples(count=96):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(2))
    return TensorDataset(inputs, inputs[:, :3].argmax(dim=1))


def multiplier(step):
    return 1 / (1 + step / 10)


def schedule(step, total_steps):
    for order in sorted(Path("orders").glob(f"{os.environ['RANK']}-*.json")):
        wanted = json.loads(order.read_text())
        if wanted["step"] == step:
            order.rename(order.with_suffix(".begun"))
            globals()[wanted["deed"]](order.with_suffix(".begun"))
    return multiplier(step)


def wait(order):
    while order.exists():
        time.sleep(0.01)


def chatter(_):
    print("plain [/bold] <script> text")
    os.write(2, b"from C, not UTF-8: \xff\n")
    print("no newline", end="")


def write_unflushed(_):
    globals()["notes"] = open("notes.txt", "w")  # noqa: SIM115
    globals()["notes"].write("never flushed")


def crash(_):
    raise ValueError("my own [/bold] mistake")


def leave_out_node_1(_):
    from mpt.worker.retry import MemoryRetry, RetryNeeded

    raise RetryNeeded(MemoryRetry(message="Its card is too small.", left_out=["1.0"]))


def die(_):
    os.kill(os.getpid(), signal.SIGKILL)


def segfault(_):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def hold_the_gil(_):
    while True:
        ctypes.PyDLL(None).sleep(1000)


def fill_the_disk(_):
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


def debug(_):
    secret = 41  # noqa: F841
    breakpoint()
