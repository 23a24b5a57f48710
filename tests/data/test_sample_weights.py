import numpy as np
import pytest
import torch
from torch.utils.data import WeightedRandomSampler

from mpt.data.loading.order import SampleOrder
from mpt.errors import InputError
from tests.support import toys
from tests.support.building import data_of, whole
from tests.support.formats import saved
from tests.support.oracle import assert_weights, job, plain_loop, recorded, recording, seeded, toy


def by_position(dataset, count=None, first=0.0):
    return [first, *range(1, count or len(dataset))]


def by_label(dataset):
    return [1 + int(label) for _, label in dataset]


def own(name, **args):
    return {"target": f"{__file__}:{name}", "args": args}


def torchs_draw(weights, epoch):
    seed = int(np.random.SeedSequence([0, epoch]).generate_state(1)[0])
    return list(WeightedRandomSampler(weights, len(weights), generator=torch.Generator().manual_seed(seed)))


def test_an_epoch_is_torchs_weighted_draw():
    weights = np.random.RandomState(0).exponential(size=5000) * (np.arange(5000) % 7 > 0)
    order = SampleOrder(5000, 2000, seed=0, shuffle=True, drop_last=False, weights=weights)
    for epoch in (1, 0):
        drawn = np.concatenate([order.batch(3 * epoch + step) for step in range(3)])
        assert drawn.tolist() == torchs_draw(weights, epoch)


def test_balanced_training_equals_a_plain_loop_across_a_resume(pool, tmp_path):
    points, model = toys.points(), seeded(toys.mlp)
    labels = points.tensors[1]
    draws = [torchs_draw(1 / labels.bincount()[labels].double(), epoch) for epoch in range(2)]
    plain_loop(model, points, [draw[at : at + 12] for draw in draws for at in range(0, 50, 12)])
    config = job(data={"shuffle": True, "sample_weights": "balanced"}, train={"micro_batch_size": 4})
    pool.train(config, tmp_path / "run", stop_after=7)
    assert_weights(pool.train(config, tmp_path / "run", resume=True).weights(), model)


def test_held_out_samples_are_never_drawn_and_repeats_are_augmented_anew(pool, tmp_path):
    keys = {"sample_weights": own("by_position"), "val_fraction": 0.2}
    pool.train(job(recording(tmp_path / "passes"), data=keys, train={"epochs": 1}), tmp_path / "run")
    kept = np.sort(np.random.RandomState(0).permutation(50)[10:])
    passes = [each for rank in recorded(tmp_path / "passes") for each in rank[-4:]]
    drawn = [pair for indices, noise, _ in passes for pair in zip(indices, noise, strict=True)]
    draw = kept[torchs_draw(kept.astype(float), 0)].tolist()
    assert sorted(index for index, _ in drawn) == sorted(draw)
    assert len(set(drawn)) == len({(index, at // 12) for at, index in enumerate(draw)}) > len(set(draw))


def test_a_files_classes_are_balanced_after_the_hold_out(tmp_path):
    source = saved(tmp_path, "a.csv", [{"text": "ab", "label": int(n % 5 == 0)} for n in range(40)])
    data = data_of(source, data={"sample_weights": "balanced", "val_fraction": 0.25})
    assert np.bincount(whole(data.train)[1], data.sample_weights) == pytest.approx([1, 1])
    weighted = data_of(source, data={"sample_weights": own("by_label"), "val_fraction": 0.25})
    assert weighted.sample_weights.tolist() == (1 + whole(data.train)[1]).tolist()
    assert weighted.fingerprint != data.fingerprint


@pytest.mark.parametrize(
    ("train", "keys", "message"),
    [
        ("points", {"sample_weights": own("by_position", count=3)}, r"each of the 50 samples.*\(3,\)"),
        ("points", {"sample_weights": own("by_position", first=-1)}, "sample 0 has the weight -1"),
        ("points", {"sample_weights": "balance"}, "expected balanced or a target"),
        ("points", {"sample_weights": "balanced", "shuffle": False}, "shuffle is false"),
        ("sentences", {"sample_weights": "balanced"}, "one class for each sample"),
        ("Stream", {"sample_weights": "balanced"}, "cannot draw from a stream"),
    ],
)
def test_weights_that_cannot_work_are_refused(train, keys, message):
    with pytest.raises(InputError, match=message):
        data_of(toy(train), data=keys)
