"""A project with the files and run folders that the manual's commands name."""

import contextlib
import shutil

import yaml

from mpt.config import load_config
from mpt.launch.run_folder.provenance import describe_launch
from mpt.runs.events import Ended
from mpt.runs.folder import RunFolder
from mpt.runs.writer import EventWriter
from tests.support import tiny_hf
from tests.support.pages import ROOT

NET = """\
import torch

class Net(torch.nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.body, self.head = torch.nn.Linear(4, width), torch.nn.Linear(width, 2)

    def forward(self, points):
        return self.head(self.body(points).relu())
"""
DATA = """\
import torch

def train_set():
    points = torch.randn(256, 4)
    return torch.utils.data.TensorDataset(points, (points[:, 0] > 0).long())
"""
CONFIG = {
    "model": "net.py:Net",
    "data": {"train": "data.py:train_set", "val_fraction": 0.25},
    "optimizer": {"lr": 0.05},
    "train": {"epochs": 4, "batch_size": 16},
    "distributed": {"workers": ["cpu", "cpu"]},
}


def write_project(folder):
    (folder / "net.py").write_text(NET)
    (folder / "data.py").write_text(DATA)
    (folder / "train.yaml").write_text(yaml.safe_dump(CONFIG))
    tiny_hf.write_records(folder / "test.jsonl", [{"text": text} for text in tiny_hf.sentences(3)])
    for name in ("configs", "examples"):
        shutil.copytree(ROOT / name, folder / name)


def finished_and_interrupted(pool, project):
    """Makes `finished` and `interrupted` in a project, as a launch would leave them."""
    config = CONFIG | {"distributed": {"workers": ["cpu"]}}
    close_run(pool.train(config, project / "finished"), "completed", 0)
    close_run(pool.train(config, project / "interrupted", stop_after=5), "interrupted", 130)


def lora_run(pool, project):
    records = [{"text": text} for text in tiny_hf.sentences(8)]
    config = {
        "model": {"hf": tiny_hf.save_gpt(project / "tiny"), "lora": {"rank": 2}},
        "data": {"train": tiny_hf.write_records(project / "texts.jsonl", records), "val_fraction": 0.25},
        "optimizer": {"lr": 1e-3},
    }
    close_run(pool.train(config, project / "lora"), "completed", 0)
    return project / "lora"


def close_run(run, status, exit_status):
    folder = RunFolder(run.folder)
    with contextlib.closing(EventWriter(folder.launcher_events)) as writer:
        writer.write(describe_launch(load_config(folder.config), restart=0))
        writer.write(Ended(status=status, exit_status=exit_status))
