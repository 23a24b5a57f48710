"""A plain single-process fp32 torch loop, and configs that ask mpt for the same job."""

import ast
from pathlib import Path

import torch
import torch.nn.functional as F

SGD = {"name": "sgd", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}


def toy(name, **args):
    return {"target": f"tests.support.toys:{name}", "args": args}


def job(*layers, **sections):
    """Two epochs of five unshuffled batches on two workers, with the given sections laid over."""
    config = {
        "model": toy("mlp"),
        "data": {"train": toy("points"), "shuffle": False},
        "optimizer": SGD,
        "train": {"epochs": 2, "batch_size": 12},
        "precision": {"mode": "fp32"},
        "distributed": {"workers": 2, "policy": "ddp"},
    }
    for layer in (*layers, sections):
        for key, value in layer.items():
            merges = key in ("data", "train", "precision", "distributed")
            config[key] = {**config[key], **value} if merges else value
    if "steps" in config["train"]:
        del config["train"]["epochs"]
    return config


def seeded(factory, **args):
    torch.manual_seed(0)
    return factory(**args)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


def in_order(size=50, batch_size=12, epochs=2):
    return [
        list(range(at, min(size, at + batch_size)))
        for _ in range(epochs)
        for at in range(0, size, batch_size)
    ]


def loss_of(model, data, indices):
    inputs, targets = data[indices]
    outputs = model(inputs)
    return F.cross_entropy(outputs.flatten(0, -2), targets.flatten())


def plain_loop(model, data, batches=None, optimizer=None, before_step=None, after_step=None):
    """Trains the model in place, and returns each step's loss. A batch with no finite loss is passed over."""
    optimizer = optimizer or sgd(model.parameters())
    losses = []
    for step, indices in enumerate(batches or in_order(len(data))):
        optimizer.zero_grad()
        loss = loss_of(model, data, indices)
        losses.append(loss.item())
        if loss.isfinite():
            loss.backward()
            if before_step:
                before_step(step, optimizer)
            optimizer.step()
            if after_step:
                after_step()
    return losses


def assert_weights(weights, model, tolerance=1e-5):
    expected = model if isinstance(model, dict) else model.state_dict()
    torch.testing.assert_close(weights, dict(expected), atol=tolerance, rtol=0)


def recording(folder, size=50):
    """Config sections that make `recorded` work."""
    folder.mkdir(exist_ok=True)
    return {
        "data": {"train": toy("Numbered", size=size), "shuffle": True},
        "step": toy("recording_step", folder=str(folder)),
        "precision": {"diagnose": False},
    }


def recorded(folder):
    """Each rank's training passes, as (indices, noise, the model's draw)."""
    return [
        [ast.literal_eval(line[2:]) for line in path.read_text().splitlines() if line.startswith("1")]
        for path in sorted(Path(folder).glob("passes*.txt"))
    ]
