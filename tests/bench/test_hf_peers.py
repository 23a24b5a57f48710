import json

import pytest

from mpt.bench.hf_peers import PEERS, contender, on_one_worker, report_of
from mpt.bench.pool import WorkerPool
from mpt.bench.trial import Measurement
from mpt.config import parse_config
from tests.support import chat_templates, tiny_hf
from tests.support.cli import run_mpt

pytest.importorskip("peft")


@pytest.fixture
def job(tmp_path):
    chats = [
        {"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]}
        for asked, answer in zip(tiny_hf.sentences(16), tiny_hf.sentences(16, seed=1), strict=True)
    ]
    return {
        "model": {"hf": tiny_hf.save_gpt(tmp_path / "model"), "lora": {"rank": 2}},
        "data": {"train": tiny_hf.write_records(tmp_path / "chats.jsonl", chats)},
        "optimizer": {"lr": 0.01},
        "train": {"steps": 3, "batch_size": 2, "max_grad_norm": 0.5},
        "precision": {"mode": "fp32"},
    }


@pytest.mark.parametrize(
    ("losses", "agrees"), [([3, 2, 1.0001], True), ([3, 2.01, 1], False), ([3, 2], False)]
)
def test_speed_is_that_after_the_warm_up_and_every_steps_loss_must_agree(job, tmp_path, losses, agrees):
    config = on_one_worker(parse_config(job, tmp_path))
    ours, peer = contender(config, "mpt"), contender(config, "TRL", 2)
    ours.measurements = [Measurement([1, 2, 3], [9, 10, 11], [3, 2, 1], precision="fp32", memory_bytes=100)]
    peer.measurements = [Measurement([1, 2, 3], [1, 3, 7], losses, precision="fp32", memory_bytes=400)]
    report = report_of(ours, [peer])
    assert ours.tokens_per_second == pytest.approx(sum(ours.tokens[1:]) / 2)
    assert (report.ratios[-1].median, not report.problems) == (pytest.approx(3), agrees)
    assert any("memory is 0.25×" in note for note in report.notes)


@pytest.mark.long
def test_tuned_peers_train_a_llama_whose_base_is_in_bf16(job, tmp_path):
    """A Llama's fp32 norms hand fp32 values to the bf16 layers after them, which only autocast allows."""
    pytest.importorskip("trl")
    job["model"]["hf"] = chat_templates.save_llama(tmp_path / "llama", tiny_hf.TEMPLATE)
    job |= {"precision": {"mode": "bf16"}, "distributed": {"workers": ["cpu"]}}
    config = on_one_worker(parse_config(job, tmp_path))
    ours, peers = contender(config, "mpt"), [contender(config, peer, 1) for peer in PEERS]
    with WorkerPool.open(config) as pool:
        for result in (ours, *peers):
            result.measurements.append(pool.run(result.trial))
    assert [peer.measurements[0].precision for peer in peers] == ["bf16", "bf16"]
    assert not report_of(ours, peers).problems


@pytest.mark.long
def test_the_trainer_and_trl_reach_mpts_loss(job, tmp_path):
    pytest.importorskip("trl")
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    options = ["--peers", "--json", "--rounds=1", "--seconds=0.01"]
    report = json.loads(run_mpt("bench", "job.yaml", *options, cwd=tmp_path, timeout=900).stdout)
    assert not report["problems"]
    assert [row["name"].partition(",")[0] for row in report["results"]] == [
        "mpt",
        *["Trainer"] * 2,
        *["TRL"] * 2,
    ]
    assert all(row["tokens_per_second"] and row["memory_bytes"] for row in report["results"])
