"""Under ddp and balanced, a step equals one device's, whatever the workers."""

import math

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from mpt.errors import InputError
from tests.support import toys
from tests.support.oracle import (
    SGD,
    assert_weights,
    in_order,
    job,
    loss_of,
    plain_loop,
    recorded,
    recording,
    seeded,
    toy,
)

UNEQUAL = [{"device": "cpu"}, {"device": "cpu", "slowdown": 4}, {"device": "cpu", "micro_batch_size": 2}]
LINKS = pytest.mark.parametrize("shared_memory", [True, False], ids=["shared-memory", "gloo"])


@pytest.mark.parametrize("micro", ["auto", 1, 5])
@pytest.mark.parametrize("workers", [1, 2, 3])
@pytest.mark.parametrize("policy", ["ddp", "balanced"])
def test_weights_and_losses_equal_a_plain_loop(pool, tmp_path, policy, workers, micro):
    config = job(
        train={"micro_batch_size": micro}, distributed={"policy": policy, "workers": UNEQUAL[:workers]}
    )
    run = pool.train(config, tmp_path / "run")
    model = seeded(toys.mlp)
    assert run.series("loss") == pytest.approx(plain_loop(model, toys.points()), abs=1e-5)
    assert_weights(run.weights(), model)
    assert run.progress["samples"] == sum(worker["samples"] for worker in run.progress["workers"]) == 100


@LINKS
@pytest.mark.parametrize("workers", [2, 3])
def test_a_model_large_enough_to_divide_among_workers(pool, tmp_path, workers, shared_memory):
    distributed = {"policy": "balanced", "workers": UNEQUAL[:workers], "shared_memory": shared_memory}
    run = pool.train(job(model=toy("mlp", width=700), distributed=distributed), tmp_path / "run")
    model = seeded(toys.mlp, width=700)
    plain_loop(model, toys.points())
    assert_weights(run.weights(), model)
    assert run.events("started")[0]["link"] == ("shared memory" if shared_memory else "gloo")


@pytest.mark.parametrize(("workers", "micro"), [(1, 5), (2, "auto"), (3, 1)])
@pytest.mark.parametrize("own_step", [False, True])
@pytest.mark.parametrize("masked", [[], range(6, 24)], ids=["uneven", "masked-share-and-batch"])
def test_tokens_are_weighted_by_their_count(pool, tmp_path, workers, micro, own_step, masked):
    config = job(
        {"step": toy("token_step")} if own_step else {},
        model=toy("Language"),
        data={"train": toy("sentences", masked=list(masked))},
        train={"micro_batch_size": micro},
        distributed={"workers": workers},
    )
    run = pool.train(config, tmp_path / "run")
    model = seeded(toys.Language)
    plain_loop(model, toys.sentences(masked=masked))
    assert_weights(run.weights(), model)
    assert run.progress["skipped_steps"] == 0


@LINKS
def test_a_last_batch_of_one_sample_is_trained_on(pool, tmp_path, shared_memory):
    config = job(data={"train": toy("points", size=25)}, distributed={"shared_memory": shared_memory})
    run = pool.train(config, tmp_path / "run")
    model = seeded(toys.mlp)
    plain_loop(model, toys.points(25))
    assert_weights(run.weights(), model)


def test_with_batch_norm_a_lone_sample_joins_the_batch_before(pool, tmp_path):
    config = job(
        model=toy("mlp", norm=True), data={"train": toy("points", size=25)}, distributed={"workers": 1}
    )
    run = pool.train(config, tmp_path / "run")
    model = seeded(toys.mlp, norm=True)
    plain_loop(model, toys.points(25), [list(range(12)), list(range(12, 25))] * 2)
    assert_weights(run.weights(), model)


def test_drop_last_leaves_out_the_short_batch(pool, tmp_path):
    run = pool.train(job(data={"drop_last": True}), tmp_path / "run")
    model = seeded(toys.mlp)
    plain_loop(model, toys.points(), in_order(48))
    assert_weights(run.weights(), model)


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({"name": "cosine"}, [(1 + math.cos(math.pi * step / 10)) / 2 for step in range(10)]),
        (
            {"name": "linear", "warmup": 2, "min_lr_ratio": 0.2},
            [0.5, 1, 1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3],
        ),
        ({"name": "wsd", "warmup": "40%"}, [0.25, 0.5, 0.75, 1, 1, 1, 1, 1, 1, 0.5]),
        (toy("halving"), [1] * 4 + [0.5] * 3 + [0.25] * 3),
    ],
)
def test_the_schedule_follows_the_step(pool, tmp_path, workers, schedule, expected):
    run = pool.train(job(schedule=schedule, distributed={"workers": workers}), tmp_path / "run")
    assert run.series("lr") == pytest.approx([0.1 * multiplier for multiplier in expected])
    model = seeded(toys.mlp)
    plain_loop(
        model, toys.points(), before_step=lambda step, o: o.param_groups[0].update(lr=0.1 * expected[step])
    )
    assert_weights(run.weights(), model)


@pytest.mark.parametrize(("workers", "shared_memory"), [(1, True), (3, True), (3, False)])
def test_parameters_that_few_or_no_samples_use(pool, tmp_path, workers, shared_memory):
    distributed = {"workers": workers, "shared_memory": shared_memory}
    run = pool.train(
        job(model=toy("Branching"), train={"batch_size": 4}, distributed=distributed), tmp_path / "run"
    )
    model = seeded(toys.Branching)
    plain_loop(model, toys.points(), in_order(batch_size=4))
    assert_weights(run.weights(), model)
    assert torch.equal(run.weights()["never.weight"], seeded(toys.Branching).never.weight)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("args", [{"sparse": True}, {"tied": True}])
def test_sparse_frozen_and_tied_weights(pool, tmp_path, workers, args):
    config = job(
        model={**toy("Language", **args), "freeze": ["mix.*"]},
        data={"train": toy("sentences")},
        optimizer={**SGD, "weight_decay": 0},
        distributed={"workers": workers},
    )
    run = pool.train(config, tmp_path / "run")
    model = seeded(toys.Language, **args)
    model.mix.requires_grad_(False)
    plain_loop(model, toys.sentences(), optimizer=torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))
    assert_weights(run.weights(), model)


@pytest.mark.parametrize(
    ("optimizer", "plain"),
    [
        ({"name": "adamw", "weight_decay": 0.1}, lambda p: torch.optim.AdamW(p, weight_decay=0.1)),
        (
            {"name": "adam", "amsgrad": True, "betas": [0.8, 0.5], "weight_decay": 0.1, "eps": 1e-4},
            lambda p: torch.optim.Adam(p, amsgrad=True, betas=(0.8, 0.5), weight_decay=0.1, eps=1e-4),
        ),
        ({"name": "sgd", "lr": 0.1, "maximize": True}, lambda p: torch.optim.SGD(p, 0.1, maximize=True)),
        ({**SGD, "nesterov": True}, lambda p: torch.optim.SGD(p, 0.1, 0.9, weight_decay=0.01, nesterov=True)),
        ({**SGD, "dampening": 0.5}, lambda p: torch.optim.SGD(p, 0.1, 0.9, 0.5, 0.01)),
        (toy("rmsprop", alpha=0.8), lambda p: toys.rmsprop(p, alpha=0.8)),
    ],
)
@pytest.mark.parametrize("workers", [1, 2])
def test_each_optimizer_equals_torchs(pool, tmp_path, workers, optimizer, plain):
    config = job(model=toy("Branching"), optimizer=optimizer, distributed={"workers": workers})
    run = pool.train(config, tmp_path / "run")
    model = seeded(toys.Branching)
    plain_loop(model, toys.points(), optimizer=plain(model.parameters()))
    assert_weights(run.weights(), model)


def test_the_first_matching_group_wins(pool, tmp_path):
    groups = [{"match": "*", "max_ndim": 1, "weight_decay": 0}, {"match": "0.*", "lr_scale": 0.1}]
    run = pool.train(job(optimizer={**SGD, "weight_decay": 0.3, "groups": groups}), tmp_path / "run")
    model = seeded(toys.mlp)
    plain = [
        {"params": [model[0].bias, model[4].bias], "weight_decay": 0},
        {"params": [model[0].weight], "lr": 0.01},
        {"params": [model[4].weight]},
    ]
    plain_loop(model, toys.points(), optimizer=torch.optim.SGD(plain, 0.1, 0.9, weight_decay=0.3))
    assert_weights(run.weights(), model)


def test_min_ndim_leaves_the_biases_out_of_a_group(pool, tmp_path):
    groups = [{"match": "*", "min_ndim": 2, "lr_scale": 0.1}]
    run = pool.train(job(optimizer={**SGD, "groups": groups}), tmp_path / "run")
    model = seeded(toys.mlp)
    plain = [
        {"params": [model[0].weight, model[4].weight], "lr": 0.01},
        {"params": [model[0].bias, model[4].bias]},
    ]
    plain_loop(model, toys.points(), optimizer=torch.optim.SGD(plain, 0.1, 0.9, weight_decay=0.01))
    assert_weights(run.weights(), model)


def test_a_group_that_matches_nothing_is_refused(pool, tmp_path):
    with pytest.raises(InputError, match="bakbone"):
        pool.train(
            job(optimizer={**SGD, "groups": [{"match": "bakbone.*", "lr_scale": 2}]}), tmp_path / "run"
        )


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize(
    "limits", [{"max_grad_norm": 0.2}, {"clip_value": 0.01}, {"max_grad_norm": 0.2, "clip_value": 0.002}]
)
def test_clipping_sees_the_combined_gradient(pool, tmp_path, workers, limits):
    config = job(model=toy("mlp", width=700), train=limits, distributed={"workers": workers})
    run = pool.train(config, tmp_path / "run")
    model, norms = seeded(toys.mlp, width=700), []

    def clip(step, optimizer):
        norms.append(
            torch.nn.utils.clip_grad_norm_(model.parameters(), limits.get("max_grad_norm", 1e9)).item()
        )
        torch.nn.utils.clip_grad_value_(model.parameters(), limits.get("clip_value", 1e9))

    plain_loop(model, toys.points(), before_step=clip)
    assert run.series("grad_norm") == pytest.approx(norms, rel=1e-4)
    assert_weights(run.weights(), model)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("optimizer", [SGD, toy("rmsprop")])
def test_channels_last_changes_nothing(pool, tmp_path, workers, optimizer):
    config = job(
        model=toy("convnet"),
        data={"train": toy("images")},
        optimizer=optimizer,
        train={"channels_last": True},
        distributed={"workers": workers},
    )
    run = pool.train(config, tmp_path / "run")
    model = seeded(toys.convnet)
    plain_loop(model, toys.images(), optimizer=None if optimizer is SGD else toys.rmsprop(model.parameters()))
    assert run.events("started")[0]["channels_last"]
    assert_weights(run.weights(), model, 1e-5 if optimizer is SGD else 1e-3)


@pytest.mark.parametrize("workers", [1, 2])
def test_validation_counts_each_sample_once(pool, tmp_path, workers):
    config = job(
        data={"val": toy("points", size=101, seed=1)},
        eval_step=toy("logging_step"),
        metrics=toy("mean_iou"),
        train={"eval_batch_size": 7, "eval_every": 4},
        distributed={"workers": workers},
    )
    run = pool.train(config, tmp_path / "run")
    model = toys.mlp()
    model.load_state_dict(run.weights())
    whole = toys.logging_step(model, toys.points(101, seed=1)[:])
    assert [event["step"] for event in run.events("validated")] == [4, 8, 10]
    assert run.metrics["val_loss"] == pytest.approx(whole["loss"].item(), abs=1e-6)
    assert run.metrics["val_size"] == pytest.approx(whole["size"].item(), abs=1e-6)
    assert run.metrics["val_miou"] == pytest.approx(toys.mean_iou(whole["sums"])["miou"].item(), abs=1e-12)


@pytest.mark.parametrize("cast_model", [False, True])
def test_half_workers_report_the_saved_models_own_loss(pool, tmp_path, cast_model):
    def gap(name, fp32_validation):
        precision = {"mode": "bf16", "cast_model": cast_model, "fp32_validation": fp32_validation}
        run = pool.train(job(data={"val": toy("points", seed=1)}, precision=precision), tmp_path / name)
        model = toys.mlp()
        model.load_state_dict(run.weights())
        return abs(run.metrics["val_loss"] - loss_of(model, toys.points(seed=1), slice(None)).item())

    assert gap("fp32", True) < 1e-6 < gap("half", False)


def test_a_steps_scalars_are_logged_by_weight(pool, tmp_path):
    run = pool.train(job(step=toy("logging_step"), distributed={"workers": UNEQUAL}), tmp_path / "run")
    logged = [value for event in run.events("steps") for value in event["scalars"]["size"]]
    assert logged == pytest.approx([toys.points()[batch][0].abs().mean().item() for batch in in_order()])


@pytest.mark.parametrize("every", [1, 3])
def test_ema_equals_torchs_and_is_validated(pool, tmp_path, every):
    from safetensors.torch import load_file

    config = job(ema={"decay": 0.8, "every": every}, data={"val": toy("points", seed=1)})
    run = pool.train(config, tmp_path / "run")
    model, steps = seeded(toys.mlp), iter(range(1, 11))
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8))
    averaged.update_parameters(model)
    plain_loop(
        model, toys.points(), after_step=lambda: next(steps) % every or averaged.update_parameters(model)
    )
    assert_weights(load_file(run.folder / "ema.safetensors"), averaged.module)
    assert_weights(run.weights(), model)
    expected = loss_of(averaged, toys.points(seed=1), slice(None)).item()
    assert run.metrics["val_ema_loss"] == pytest.approx(expected, abs=1e-5)


def test_preview_runs_in_eval_mode_at_each_validation(pool, tmp_path):
    run = pool.train(job(preview=toy("draw")), tmp_path / "run")
    previews = run.events("previewed")
    assert [event["step"] for event in previews] == [5, 10]
    training, total = (run.folder / previews[-1]["files"][0]).read_text().split()
    assert (training, float(total)) == ("False", pytest.approx(run.weights()["0.weight"].sum().item()))


def test_shuffling_gives_every_sample_once_in_one_order_for_any_workers(pool, tmp_path):
    def seen(workers, loaders):
        folder = tmp_path / f"{workers}"
        pool.train(
            job(recording(folder), data={"loader_workers": loaders}, distributed={"workers": workers}),
            folder / "run",
        )
        steps = zip(*recorded(folder), strict=True)
        return [
            sample
            for step in steps
            for indices, noise, _ in step
            for sample in zip(indices, noise, strict=True)
        ]

    alone = seen(1, 0)
    first, second = ([index for index, _ in epoch] for epoch in (alone[:50], alone[50:]))
    assert sorted(first) == sorted(second) == list(range(50))
    assert first != second
    assert len({noise for _, noise in alone}) == 100
    assert seen(2, 2) == alone


def test_workers_draw_their_own_numbers_and_a_rerun_is_identical(pool, tmp_path):
    config = job(recording(tmp_path), model=toy("mlp", dropout=0.5))
    first = pool.train(config, tmp_path / "first").weights()
    draws = [draw for passes in recorded(tmp_path) for *_, draw in passes]
    assert len(set(draws)) == len(draws) == 20
    assert_weights(pool.train(config, tmp_path / "second").weights(), first, 0)


@LINKS
def test_batch_norm_statistics_are_combined_by_work(pool, tmp_path, shared_memory):
    config = job(
        model=toy("mlp", norm=True),
        train={"steps": 1, "batch_size": 5},
        distributed={"workers": 3, "shared_memory": shared_memory},
    )
    run = pool.train(config, tmp_path / "run")
    assert [worker["samples"] for worker in run.progress["workers"]] == [3, 2, 0]
    hidden = seeded(toys.mlp, norm=True)[0](toys.points()[:5][0]).detach()
    variance = 0.6 * hidden[:3].var(0) + 0.4 * hidden[3:].var(0)
    torch.testing.assert_close(run.weights()["1.running_mean"], 0.1 * hidden.mean(0))
    torch.testing.assert_close(run.weights()["1.running_var"], 0.9 + 0.1 * variance)
    torch.testing.assert_close(run.weights()["1.num_batches_tracked"], torch.tensor(1))
    assert "share" in run.notes("batch-norm")[0]["message"]


def test_an_unseeded_constructor_starts_every_worker_alike(pool, tmp_path):
    config = job(model=toy("unseeded"), optimizer={**SGD, "lr": 0}, distributed={"shared_memory": False})
    run = pool.train(config, tmp_path / "run")
    model = toys.mlp()
    model.load_state_dict(run.weights())
    assert run.series("loss") == pytest.approx([loss_of(model, toys.points(), b).item() for b in in_order()])


@pytest.mark.parametrize("loaders", [0, 1])
@pytest.mark.parametrize("after", [0, 20], ids=["in-the-trial", "in-mid-run"])
def test_out_of_memory_shrinks_only_that_workers_passes(pool, tmp_path, after, loaders):
    config = job(
        model=toy("Cramped", room=2, after=after), data={"loader_workers": loaders}, train={"epochs": 4}
    )
    run = pool.train(config, tmp_path / "run")
    model = seeded(toys.Cramped, room=2)
    plain_loop(model, toys.points(), in_order(epochs=4))
    assert_weights(run.weights(), model)
    assert {note["rank"] for note in run.notes("out-of-memory")} == {1}
