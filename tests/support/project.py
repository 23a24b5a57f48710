"""A folder with a config for the job in faulty.py, and the means to give it orders."""

import json
import shutil

import torch
from safetensors.torch import load_file

from tests.support import faulty
from tests.support.cli import Command, read_events, read_report, run_mpt

STEPS_PER_EPOCH = 8
STEPS = 24
CONFIG = """\
model: {target: "job.py:net"}
data: {train: "job.py:samples", shuffle: false, loader_workers: 0}
optimizer: {name: sgd, lr: 0.1, momentum: 0.9}
schedule: {target: "job.py:schedule"}
train: {epochs: 3, batch_size: 12}
precision: {mode: fp32}
distributed: {policy: ddp, workers: 1}
"""


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.run = folder / "run"
        self._orders = 0
        (folder / "orders").mkdir(parents=True)
        (folder / "train.yaml").write_text(CONFIG)
        shutil.copy(faulty.__file__, folder / "job.py")

    def order(self, deed, step, rank=0):
        """Have `rank` call `deed` once, in batch `step`. Returns a file that appears when it does."""
        self._orders += 1
        path = self.folder / "orders" / f"{rank}-{self._orders}.json"
        path.write_text(json.dumps({"step": step, "deed": deed.__name__}))
        return path.with_suffix(".begun")

    def start(self, *arguments, **options):
        return Command("train", "train.yaml", "--run-dir", "run", *arguments, cwd=self.folder, **options)

    def train(self, *arguments, status=0, **options):
        with self.start(*arguments, **options) as command:
            return command.wait(status)

    def resume(self, *arguments, status=0):
        return run_mpt("train", "--resume", "run", *arguments, cwd=self.folder, status=status)

    def report(self):
        return read_report(self.run)

    def events(self, kind):
        return read_events(self.run, kind)

    def weights(self):
        return load_file(self.run / "model.safetensors")

    def contents(self):
        """Every file and folder of the run."""
        return {path: path.is_file() and path.read_bytes() for path in self.run.rglob("*")}


def assert_plain_loops_weights(weights, epochs=3):
    model, (inputs, targets) = faulty.net(), faulty.samples().tensors
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step, batch in enumerate(torch.arange(96).split(12) * epochs):
        optimizer.param_groups[0]["lr"] = 0.1 * faulty.multiplier(step)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs[batch]), targets[batch]).backward()
        optimizer.step()
    torch.testing.assert_close(weights, dict(model.state_dict()), rtol=0, atol=1e-5)
