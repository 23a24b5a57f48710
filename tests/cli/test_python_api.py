import functools
import queue
import sys

import pytest
import torch
import yaml

import mpt
from mpt.config.objects import with_targets_for_objects
from tests.support import faulty
from tests.support.cli import PATIENCE, Command, wait_until
from tests.support.project import CONFIG, STEPS, Project, assert_plain_loops_weights

SCRIPT = """
import mpt, torch

class Net(torch.nn.Linear):
    pass

def samples():
    return torch.utils.data.TensorDataset(torch.randn(8, 3), torch.zeros(8).long())

{guard}
    model = {{"target": Net, "args": {{"in_features": 3, "out_features": 2}}}}
    run = mpt.train({{"model": model, "data": {{"train": samples}}}}, "train.steps=3", "precision.mode=fp32")
    print("returned", run.status, run.step)
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    made = Project(tmp_path / "my project")
    monkeypatch.chdir(made.folder)
    return made


def test_classes_and_functions_become_targets():
    given = {"model": functools.partial(faulty.net, width=3), "loss": torch.nn.functional.mse_loss}
    assert with_targets_for_objects(given) == {
        "model": {"target": f"{faulty.__file__}:net", "args": {"width": 3}},
        "loss": "torch.nn.functional:mse_loss",
    }


@pytest.mark.parametrize(
    "model",
    [
        torch.nn.Linear(1, 1),
        lambda: None,
        "__main__:Net",
        {"target": "job.py:net", "args": {"a": torch.ones(1)}},
    ],
)
def test_an_object_that_a_worker_cannot_import_is_refused_at_once(project, model):
    with pytest.raises(mpt.InputError, match=r"model.*: a worker cannot import"):
        mpt.train(yaml.safe_load(CONFIG) | {"model": model})
    assert not (project.folder / "runs").exists()


def test_a_failed_run_raises_with_the_workers_traceback_and_the_run(project):
    project.order(faulty.crash, step=3)
    with pytest.raises(mpt.TrainingFailed, match=r"(?s)my own .* mistake.*job\.py") as failed:
        mpt.train("train.yaml", run_dir="run")
    assert failed.value.run.status == "failed"


@pytest.mark.parametrize(
    ("guard", "status", "words"),
    [
        ('if __name__ == "__main__":', 0, "returned completed 3"),
        pytest.param("if True:", 1, "Put the call under", marks=pytest.mark.long),
    ],
)
def test_a_script_trains_its_own_class(tmp_path, guard, status, words):
    (tmp_path / "script.py").write_text(SCRIPT.format(guard=guard))
    with Command("script.py", program=(sys.executable,), cwd=tmp_path) as command:
        assert words in command.wait(status).output


def test_in_a_jupyter_kernel_an_interrupt_saves_and_the_next_cell_resumes(project, tmp_path):
    pytest.importorskip("ipykernel")
    from jupyter_client import KernelManager

    manager = KernelManager(transport="ipc", ip=str(tmp_path / "k"))
    manager.start_kernel(cwd=str(project.folder))
    client, shown = manager.client(), []

    def outputs_until(done):
        while not done():
            try:
                shown.append(client.get_iopub_msg(timeout=PATIENCE))
            except queue.Empty:
                pytest.fail(f"the kernel fell silent after {shown}")

    def cell(code):
        return client.execute_interactive(code, output_hook=shown.append, timeout=PATIENCE)["content"]

    try:
        client.start_channels()
        client.wait_for_ready(PATIENCE)
        refused = cell("import mpt\ndef net(): pass\nmpt.train({'model': net, 'data': {'train': 'a.npz'}})")
        assert refused["ename"] == "InputError" and "defined in a notebook" in refused["evalue"]

        held = project.order(faulty.wait, step=5)
        client.execute("mpt.train('train.yaml', run_dir='run')")
        wait_until(held.exists)
        outputs_until(lambda: "24 steps" in str(shown))
        manager.interrupt_kernel()
        outputs_until(lambda: "Stopping after a checkpoint" in str(shown))
        held.unlink()
        assert client.get_shell_msg(timeout=PATIENCE)["content"]["ename"] == "KeyboardInterrupt"
        assert 0 < project.events("saved")[-1]["step"] < STEPS

        shown.clear()
        code = "run = mpt.train('train.yaml', run_dir='run', resume=True)\nassert run.status == 'completed'"
        assert cell(code)["status"] == "ok"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert [message["msg_type"] for message in shown].count("display_data") == 1
    updates = [each["content"]["data"] for each in shown if each["msg_type"] == "update_display_data"]
    assert f'<progress value="{STEPS}" max="{STEPS}"' in updates[-1]["text/html"]
    assert_plain_loops_weights(project.weights())
