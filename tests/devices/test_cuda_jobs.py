"""A chat LoRA from training to `mpt eval` and `mpt chat`, on small pretend cards of two generations."""

import json
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

from mpt_cli.main import app
from tests.fastpath.test_training import job as chat_job
from tests.support.hardware import CUDA_130, RTX_4090, T4, host
from tests.support.pool import Finished, train_on_rank
from tests.support.pretend_cuda import PretendGpu
from tests.support.tiny_lms import tiny_lm

pytest.importorskip("peft")

AMPERE = {"capability": (8, 6), "memory": 3 * 2**30, "workspace": 2**25}
TURING = {"capability": (7, 5), "memory": 2**30, "workspace": 2**25}


def train_on_own_card(group, job, cards):
    with (
        PretendGpu(**cards[group.rank]).installed(),
        mock.patch.object(torch.distributed, "destroy_process_group"),
    ):
        return train_on_rank(group, job)


@pytest.mark.long
@pytest.mark.parametrize("cards", [[AMPERE], [TURING], [AMPERE, TURING]], ids=["ampere", "turing", "both"])
def test_a_lora_trains_evaluates_and_chats_as_on_a_cpu(pool, tmp_path, monkeypatch, cards):
    config = chat_job(
        tmp_path,
        tiny_lm("llama", vocab_size=512, hidden_size=32, head_dim=8).bfloat16(),
        micro_batch_tokens=64,
    )
    config["model"]["lora"] = {"rank": 2}
    expected = pool.train(config, tmp_path / "cpu")
    config["precision"] = {"scaler": {"initial_scale": 128}}
    config["distributed"]["workers"] = [
        {"device": f"cuda:{index}", "precision": "bf16" if card is AMPERE else "fp16"}
        for index, card in enumerate(cards)
    ]
    given = pool.job(config, tmp_path / "gpu")
    run = Finished(given.run_dir, pool.call(len(cards), train_on_own_card, given, cards)[0])
    assert run.series("loss") == pytest.approx(expected.series("loss"), rel=0.02)
    assert not run.notes("fast-path-fallback")

    monkeypatch.chdir(tmp_path)  # and back again, from wherever a command goes
    monkeypatch.setattr(
        "mpt.launch.placement.discover", lambda: host(CUDA_130, RTX_4090 if cards[0] is AMPERE else T4)
    )

    def mpt(*arguments, typed=None):
        with PretendGpu(**cards[0]).installed() as gpu:
            result = CliRunner().invoke(
                app, [arguments[0], str(run.folder), *arguments[1:]], typed, catch_exceptions=False
            )
        assert result.exit_code == 0 and gpu.operations, result.output
        return result.stdout

    scores = json.loads(mpt("eval", "--json"))
    assert scores["val_loss"] == pytest.approx(expected.metrics["val_loss"], rel=0.02)
    mpt("chat", "--max-new-tokens", "3", typed="the cat\n")
