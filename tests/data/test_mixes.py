"""Lists of sources: their batches, their shares of an epoch, and their own validation metrics."""

import json

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from mpt.config import dump_config, load_config, with_overrides
from mpt.config.compare import portable
from mpt.config.relocation import relocated
from mpt.data.loading.order import Mixture, SampleOrder
from mpt.errors import InputError
from mpt.training.evaluation import deal_batches
from mpt_cli.main import app
from tests.support import tiny_hf
from tests.support.building import configure, data_of, whole
from tests.support.formats import saved


def shapes(tmp_path):
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b c"}]
    return [
        saved(tmp_path, "a.csv", [{"instruction": f"a {n}", "output": "b"} for n in range(6)]),
        saved(tmp_path, "a.parquet", [{"text": "c d " * (n + 1)} for n in range(4)]),
        saved(tmp_path, "a.jsonl", [{"messages": turns * (n + 1)} for n in range(2)]),
    ]


def test_a_batch_from_three_shapes_holds_each_sample_as_its_own_source_gives_it(tmp_path):
    model, sources = {"hf": tiny_hf.save_gpt(tmp_path / "base")}, shapes(tmp_path)
    alone = [data_of(source, model=model).train for source in sources]
    rows = [each.fetch(np.array([n]), 0) for each in alone for n in range(each.size)]
    data = data_of([s | {"weight": w} for s, w in zip(sources, (2, 1, 1), strict=True)], model=model)
    indices = np.random.RandomState(0).permutation(12)
    batch = data.train.fetch(indices, 0)
    for name, fill in (("input_ids", data.pretrained.pad_id), ("attention_mask", 0), ("labels", -100)):
        wanted = torch.nn.utils.rnn.pad_sequence([rows[n][name][0] for n in indices], True, fill)
        assert torch.equal(batch[name], wanted)
    means = [float((whole(each)["labels"][:, 1:] != -100).sum()) / each.size for each in alone]
    share = 6 * means[0] / np.dot(means, [6, 3, 3])
    assert f"a.csv gives 50.0% of the samples and {share:.1%} of the counted" in data.readings[-1].message


@pytest.mark.parametrize("shuffle", [True, False])
def test_each_source_gives_its_share_and_all_its_samples_before_it_repeats_one(shuffle):
    def order():
        mixture = Mixture([5, 28, 7], [2, 1, 1])
        return SampleOrder(40, 8, seed=3, shuffle=shuffle, drop_last=False, weights=mixture)

    run = order()
    batches = [run.batch(step) for step in range(30)]
    drawn = np.concatenate(batches)
    for start, size, count in ((0, 5, 20), (5, 28, 10), (33, 7, 10)):
        mine = (drawn >= start) & (drawn < start + size)
        assert mine.reshape(6, 40).sum(1).tolist() == [count] * 6
        laps = drawn[mine][: mine.sum() // size * size].reshape(-1, size)
        assert (np.sort(laps) == np.arange(start, start + size)).all()
    assert all(np.array_equal(order().batch(step), batches[step]) for step in (7, 22))  # as after a resume


def test_a_tiny_weight_still_gives_a_sample_and_an_empty_source_none():
    assert Mixture([5, 5, 0], [1, 1e-9, 1]).counts == [9, 1, 0]


def test_the_classes_are_those_of_all_sources_and_held_out_samples_are_never_drawn(tmp_path):
    sources = [
        saved(tmp_path, name, [{"text": f"{label} {n}", "label": label} for n in range(10)]) | {"weight": 1}
        for name, label in (("a.csv", "good"), ("a.jsonl", "bad"))
    ]
    data = data_of(sources, data={"val_fraction": 0.25})
    assert data.class_names == ["bad", "good"]
    drawn = data.sample_weights.arrange(0, 0, True)
    assert sorted(torch.bincount(data.train.fetch(drawn, 0)[1]).tolist()) == [7, 8]
    assert not set(data.train.indices[drawn]) & set(data.val.indices)


def test_targets_and_files_mix(tmp_path):
    (tmp_path / "d.py").write_text(
        "import torch\ndef rows():\n    return [(torch.ones(2), torch.tensor(1))] * 3\n"
    )
    np.savez(tmp_path / "a.npz", x=np.zeros((2, 2)), y=[0, 1])
    data = data_of(
        [{"target": f"{tmp_path}/d.py:rows", "weight": 1}, {"path": f"{tmp_path}/a.npz", "weight": 4}]
    )
    assert whole(data.train)[0][:, 0].tolist() == [1, 1, 1, 0, 0] and data.sample_weights.counts == [1, 4]


def test_sources_that_serve_no_one_task_are_refused(tmp_path):
    pairs = saved(tmp_path, "a.json", [{"prompt": "a", "chosen": "b", "rejected": "c"}])
    with pytest.raises(InputError, match=r"a\.json:2: .*must serve one task"):
        data_of([shapes(tmp_path)[1], pairs])
    for width in (2, 3):
        np.savez(tmp_path / f"{width}.npz", x=np.zeros((2, width)), y=[0, 1])
    with pytest.raises(InputError, match=r"data\.train\.1: its samples cannot share a batch"):
        data_of([f"{tmp_path}/2.npz", f"{tmp_path}/3.npz"])


@pytest.mark.parametrize(
    ("train", "val", "message"),
    [
        ([{"path": "a", "weight": 1}, "b"], None, r"data\.train\.1: has no weight"),
        (["a", {"path": "b", "wieght": 1}], None, r'in data\.train\.1; did you mean "weight"'),
        ([], None, "at least one source"),
        ("a", [{"path": "a", "name": "x"}] * 2, "one name"),
        ("a", [{"path": "a", "weight": 1}], "every sample once"),
    ],
)
def test_a_wrong_list_is_refused(train, val, message):
    with pytest.raises(InputError, match=message):
        configure(train, data={"val": val})


def test_the_paths_in_a_list_are_anchored_overridden_and_moved(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    old.mkdir()
    data = {"train": [{"path": "a.csv", "weight": 1}, {"target": "d.py:rows", "weight": 1}], "val": ["b.csv"]}
    (old / "c.yaml").write_text(json.dumps({"model": "mlp", "data": data, "train": {"steps": 1}}))
    config = with_overrides(load_config(old / "c.yaml"), ["data.train.1.weight=3"])
    assert (config.data.train[1].weight, config.data.val[0].path) == (3, str(old / "b.csv"))
    for name in ("a.csv", "b.csv", "d.py"):
        (old / name).write_text(dump_config(config))
    assert load_config(old / "a.csv") == config
    old.rename(new)
    moved = relocated(config, old, new)
    assert (moved.data.train[0].path, moved.data.train[1].target) == (f"{new}/a.csv", f"{new}/d.py:rows")
    assert portable(moved) == portable(config)


def test_validation_is_dealt_by_speed_where_that_saves_time():
    evenly = [0, 1] * 20
    assert np.bincount(deal_batches([1.0] * 40, evenly, [3.0, 1.0])).tolist() == [30, 10]
    assert deal_batches([1.0] * 40, evenly, [300.0, 100.0]) == evenly


def test_named_sources_are_scored_apart_and_a_mix_resumes_exactly(pool, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def source(file, count, **keys):
        return saved(tmp_path, file, [{"text": f"{file} " * (n + 1)} for n in range(count)]) | keys

    def train(folder, val, **keys):
        job = {
            "model": {"name": "gpt", "args": {"depth": 1, "width": 16, "heads": 2}},
            "data": {"train": mix, "val": val, "max_length": 32},
            "train": {"steps": 5, "batch_size": 4, "eval_every": None, "eval_batch_size": 1},
            "precision": {"mode": "fp32"},
            "distributed": {"workers": [{"device": "cpu", "threads": 1}] * 2},
        }
        return pool.train(job, tmp_path / folder, **keys)

    mix = [source("a.csv", 3, weight=2), source("a.jsonl", 7, weight=1)]
    val = [source("a.json", 34, name="one"), source("a.tsv", 2, name="two")]
    train("both", val, stop_after=2)
    run = train("both", val, resume=True)
    alone = [train(each["name"], {"path": each["path"]}).metrics["val_loss"] for each in val]
    assert [run.metrics["val_one_loss"], run.metrics["val_two_loss"]] == pytest.approx(alone, rel=1e-6)
    tokens = [7 + 14 + 21 + 28 + 32 * 30, 6 + 12]
    assert run.metrics["val_loss"] == pytest.approx(np.average(alone, weights=tokens), rel=1e-6)
    scored = CliRunner().invoke(app, ["eval", str(run.folder), "--json", "distributed.workers=[cpu]"])
    assert json.loads(scored.stdout) == pytest.approx(run.metrics | {"samples": 36}, rel=1e-5)
