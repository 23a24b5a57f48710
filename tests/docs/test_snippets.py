"""Every snippet of the README and the manual runs, and every link leads somewhere.

By default a command that would start workers has its arguments and config checked, and the others run.
The `long` tests start the workers too, unless the job needs a model from the hub.
"""

import importlib.util
import json
import math
import re
import shutil
import tomllib
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import typer.main
from typer.testing import CliRunner

from mpt.config import load_config
from mpt.launch.multinode.cluster import parse_cluster
from mpt.sweep.grid import plan_trials
from mpt_cli.main import app
from tests.support import sandbox, tiny_hf
from tests.support.cli import run_mpt
from tests.support.pages import PAGES, ROOT, anchors, blocks, prose

COMMANDS = typer.main.get_command(app).commands
SHELL_BLOCKS = [block for block in blocks("sh", "text") if block.commands]
LAUNCHERS = ("train", "check", "bench", "sweep")


def mpt_arguments(words):
    return words[1:] if Path(words[0]).name == "mpt" else None


def is_slow(arguments, block):
    if arguments[0] in LAUNCHERS:
        return "--nnodes" not in arguments  # those need other hosts
    return "wgpu" in arguments or needs_lora(arguments, block)


def needs_lora(arguments, block):
    if arguments[0] in ("eval", "predict", "chat"):
        return True
    return arguments[0] == "export" and ("--merge" in arguments or block.page.name == "hugging-face.md")


def has_slow_commands(block):
    return any(is_slow(arguments, block) for arguments in filter(None, map(mpt_arguments, block.commands)))


@pytest.fixture(scope="module")
def stock(pool, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    sandbox.write_project(folder)
    sandbox.finished_and_interrupted(pool, folder)
    return folder


@pytest.fixture(scope="module")
def lora(pool, stock):
    pytest.importorskip("peft")
    return sandbox.lora_run(pool, stock)


class Shell:
    """Takes one block's commands in order. A run folder appears when a command first names it."""

    def __init__(self, block, request, slow):
        self.block, self.request, self.slow = block, request, slow
        # Once a job needs the hub, commands only have their arguments checked.
        self.needs_hub = block.page.name == "big-model.md"  # its config is in a block of its own
        self.stock, self.monkeypatch = map(request.getfixturevalue, ("stock", "monkeypatch"))
        self.monkeypatch.chdir(request.getfixturevalue("tmp_path"))
        if not any(words[1:2] == ["init"] for words in block.commands):
            sandbox.write_project(Path.cwd())
        if self.needs_hub:
            *_, pair = (each for each in blocks("yaml") if each.page == block.page)
            Path("pair.yaml").write_text(pair.text)

    def run(self):
        for words in self.block.commands:
            if arguments := mpt_arguments(words):
                self.mpt(arguments)
            elif words[0] == "cd" and Path(words[1]).is_dir():
                self.monkeypatch.chdir(words[1])
            else:
                assert_exists(words)

    def mpt(self, arguments):
        arguments = arguments[: arguments.index(">")] if ">" in arguments else arguments
        name, rest = arguments[0], arguments[1:]
        options = COMMANDS[name].make_context(name, list(rest)).params
        if name in LAUNCHERS:
            self.launch(arguments, options)
        elif name == "plan" and load_config(options["config"], options["overrides"] or ()).model.hf:
            self.needs_hub = True
        elif any(word.endswith(".gguf") for word in arguments):
            return  # it needs llama.cpp, and tests/export runs it
        elif not self.needs_hub and (self.slow or not is_slow(arguments, self.block)):
            if "wgpu" in arguments:
                require_adapter()
            self.provide_runs(arguments)
            result = CliRunner().invoke(app, arguments, catch_exceptions=False)
            assert result.exit_code == 0, result.output
            if "--json" in arguments or name == "schema":
                json.loads(result.stdout)

    def provide_runs(self, arguments):
        adapter = needs_lora(arguments, self.block)
        named = [word for word in arguments if word.startswith("runs/")]
        for path in named or ["runs/newest"] * (arguments[0] == "inspect-run"):
            if not Path(path).exists():
                run = self.request.getfixturevalue("lora") if adapter else self.stock / "finished"
                shutil.copytree(run, path)

    def launch(self, arguments, options):
        words = [str(word) for word in options.get("arguments") or ()]
        if arguments[0] == "check":
            words = [str(options["config"]), *(options["overrides"] or ())]
        if arguments[0] == "sweep":
            assert plan_trials(Path(options["config"]), options["values"])
            return run_mpt(*arguments, timeout=900) if self.slow else None
        if resumed := options.get("resume"):
            shutil.rmtree(resumed, ignore_errors=True)
            shutil.copytree(self.stock / "interrupted", resumed)
            words.insert(0, f"{resumed}/config.yaml")
        config = load_config(words[0], words[1:]) if words and "=" not in words[0] else None
        self.needs_hub |= bool(config and config.model.hf)
        if "--nnodes" in arguments:
            self.monkeypatch.setenv("MPT_JOIN_TOKEN", "as node 0 printed it")
            assert parse_cluster(options["nnodes"], options["node_rank"], options["rdzv_endpoint"])
        elif self.slow and not self.needs_hub:
            if arguments[0] == "bench":
                arguments = [*arguments, "--seconds=0.01", "--rounds=1"]
                arguments += [] if config else ["train.batch_size=8"]
            elif config.workdir.name == "configs":
                arguments = [*arguments, "train.steps=4"]
            run_mpt(*arguments, timeout=900)


def require_adapter():
    pytest.importorskip("wgpu")
    from mpt.devices.errors import InvalidDevice
    from mpt.parity.wgpu_backend import find_adapters

    try:
        find_adapters()
    except InvalidDevice as error:
        pytest.skip(str(error))


def assert_exists(words):
    """For the commands that install, test or time the project, which cannot run inside a test."""
    program = Path(words[0]).name
    if program.startswith("python"):
        if words[1] == "-m":
            assert importlib.util.find_spec(words[2]), words
        else:
            assert (ROOT / words[1]).is_file(), words
    elif program == "pip":
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        extras = ",".join(re.findall(r"\[(.+?)\]", " ".join(words))).split(",")
        assert words[1] == "install" and set(extras) <= {"", *project["optional-dependencies"]}, words
    elif program not in ("pytest", "git", "cd", "source"):
        assert (ROOT / words[0]).stat().st_mode & 0o111, words


@pytest.mark.parametrize("block", SHELL_BLOCKS, ids=str)
def test_commands_hold(block, request):
    Shell(block, request, slow=False).run()


@pytest.mark.long
@pytest.mark.parametrize("block", list(filter(has_slow_commands, SHELL_BLOCKS)), ids=str)
def test_slow_commands_run(block, request):
    Shell(block, request, slow=True).run()


@pytest.mark.parametrize("block", blocks("yaml"), ids=str)
def test_yaml_loads_over_a_minimal_config(block, tmp_path):
    (tmp_path / "minimal.yaml").write_text("model: {target: net.py:Net}\ndata: {train: data.py:train_set}\n")
    (tmp_path / "snippet.yaml").write_text(f"base: minimal.yaml\n{block.text}", "utf-8")
    load_config(tmp_path / "snippet.yaml")


@pytest.mark.parametrize("block", blocks("json"), ids=str)
def test_json_parses(block):
    assert json.loads(block.text)


def assumed_names():
    import mpt

    model, inputs, labels = torch.nn.Linear(4, 2), torch.ones(3, 4), torch.tensor([0, 1, 0])
    return {
        "torch": torch,
        "F": F,
        "ElCheLoop": mpt.ElCheLoop,
        "CLASSES": 2,
        "device": "cpu",
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters()),
        "loss_function": F.cross_entropy,
        "batches": [(inputs, labels)],
        "mean_loss": lambda model, batch: model(batch[0]).mean(),
        "epochs": 1,
        "dataset": range(100),
        "train_one_step": len,
    }


def use_step_of_a_vae(names):
    assert names["step"](lambda image: (image + 1, 2.0), {"image": torch.zeros(3)})["loss"] == 1.2


def use_step_of_the_speller(names):
    assert names["step"](names["model"], (torch.ones(2, 4), torch.tensor([3, 4]), None))["weight"] == 7


def use_metrics(names):
    scores, mask = torch.eye(2)[[0, 1, 1]], torch.tensor([0, 1, 0])
    assert names["metrics"](names["eval_step"](lambda image: image, (scores, mask))["sums"]) == {"miou": 0.5}


def use_schedule(names):
    assert [names["thirds"](step, 9) for step in (2, 3, 8)] == pytest.approx([1, 0.1, 0.01])


def use_optimizers(names):
    optimizers = names["build"]([{"params": list(torch.nn.Linear(2, 2).parameters())}])
    assert [len(each.param_groups[0]["params"]) for each in optimizers] == [1, 1]


def use_batch_loss(names):
    model, rows = torch.nn.Identity(), torch.eye(2)
    model.log_scale = torch.tensor(0.0)
    features = names["embed"](model, {"query": rows, "document": rows})["features"]
    assert names["info_nce"](model, *features).item() == pytest.approx(math.log(1 + 1 / math.e))


USES = {
    ("own-code.md", "embed"): use_batch_loss,
    ("optimizers.md", "build"): use_optimizers,
    ("trackers.md", "show"): lambda names: names["show"](10, {"loss": 0.52}),
    ("models.md", "step"): use_step_of_a_vae,
    ("models.md", "eval_step"): use_metrics,
    ("porting.md", "step"): use_step_of_the_speller,
    ("porting.md", "thirds"): use_schedule,
}


@pytest.mark.parametrize("block", blocks("python"), ids=str)
def test_python_runs(block, stock, tmp_path, monkeypatch):
    shutil.copytree(stock / "finished", tmp_path / "runs/my-run")
    monkeypatch.chdir(tmp_path)
    if "my-model" in block.text:
        pytest.importorskip("transformers")
        tiny_hf.save_gpt(tmp_path / "my-model")
    if "mpt.train(" in block.text:
        sandbox.write_project(tmp_path)
    names = assumed_names()
    exec(compile("\n" * block.line + block.text, block.page, "exec"), names)
    if defined := re.search(r"^def (\w+)", block.text, re.MULTILINE):
        USES[block.page.name, defined[1]](names)


def test_no_block_escapes_these_tests():
    assert {block.language for block in blocks()} <= {"sh", "text", "yaml", "json", "python"}
    assert 2 * len(blocks()) == sum(page.read_text("utf-8").count("```") for page in PAGES)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_files_named_in_prose_exist(page):
    for span in re.findall(r"`([^`]+)`", prose(page)):
        if command := re.match(r"mpt ([a-z][a-z-]*)", span):
            flags = {flag for parameter in COMMANDS[command[1]].params for flag in parameter.opts}
            assert set(re.findall(r"--[a-z-]+", span)) <= {*flags, "--help"}, span
        elif path := re.match(r"(python )?((benchmarks|cli|configs|examples|mpt|scripts|tests)/\S*)", span):
            assert any(ROOT.glob(path[2].rstrip("/"))), span
