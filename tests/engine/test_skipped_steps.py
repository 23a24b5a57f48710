"""Non-finite steps, in real runs."""

import pytest
import torch

from tests.support import toys
from tests.support.oracle import assert_weights, job, plain_loop, seeded, toy


def fp16(**scaler):
    return {"precision": {"mode": "fp16", "scaler": scaler}}


def test_endless_overflow_stops_at_the_floor_and_keeps_the_weights(pool, tmp_path):
    run = pool.train(
        job(fp16(), step=toy("scaled_step", factor=1e30), train={"steps": 200}), tmp_path / "run"
    )
    assert run.outcome.reason == "diverged"
    assert run.progress["step"] == run.progress["skipped_steps"] == 50
    assert run.series("scale")[:5] == [32768, 16384, 8192, 4096, 1024]
    assert run.progress["scaler"]["loss_scale"] == 1
    assert_weights(run.weights(), seeded(toys.mlp), 0)


def test_zero_gradients_stop_the_scale_at_its_ceiling(pool, tmp_path):
    config = job(
        fp16(growth_interval=1), step=toy("scaled_step", factor=0), train={"steps": 300, "eval_every": None}
    )
    scaler = pool.train(config, tmp_path / "run").progress["scaler"]
    assert (scaler["loss_scale"], scaler["num_scale_increases"], scaler["overflow_steps"]) == (2**24, 8, 0)


@pytest.mark.parametrize("mode", ["fp16", "bf16", "fp32"])
@pytest.mark.parametrize("workers", [1, 2])
def test_a_nan_batch_moves_nothing_and_training_goes_on(pool, tmp_path, mode, workers):
    from safetensors.torch import load_file

    def state(steps):
        config = job(
            model=toy("mlp", norm=True),
            data={"train": toy("points", poisoned=[35])},
            optimizer={"name": "adamw", "weight_decay": 0.5},
            train={"steps": steps},
            precision={"mode": mode, "scaler": {"initial_scale": 64}},
            distributed={"workers": workers},
        )
        run = pool.train(config, tmp_path / f"{steps}")
        (checkpoint,) = (run.folder / "checkpoints").iterdir()
        return run, run.weights() | load_file(checkpoint / "optimizer.safetensors")

    (_, before), (skipped, after), (went_on, later) = state(2), state(3), state(4)
    assert_weights(after, before, 0)
    assert skipped.series("skipped") == went_on.series("skipped") == [3]
    assert all(tensor.isfinite().all() for tensor in later.values())
    assert not torch.equal(later["0.weight"], before["0.weight"])


@pytest.mark.parametrize("workers", [1, 2])
def test_a_skipped_step_does_not_count_in_adams_bias_correction(pool, tmp_path, workers):
    config = job(
        data={"train": toy("points", poisoned=[0])},
        optimizer={"name": "adamw", "lr": 0.01, "weight_decay": 0.5},
        distributed={"workers": workers},
    )
    model = seeded(toys.mlp)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.5)
    plain_loop(model, toys.points(poisoned=[0]), optimizer=optimizer)
    assert_weights(pool.train(config, tmp_path / "run").weights(), model)


def test_clipping_and_the_logged_norm_are_unscaled(pool, tmp_path):
    run = pool.train(job(fp16(), train={"max_grad_norm": 0.1, "steps": 4}), tmp_path / "run")
    model, norms = seeded(toys.mlp), []
    batches = [list(range(at, at + 12)) for at in range(0, 48, 12)]
    clip = torch.nn.utils.clip_grad_norm_
    plain_loop(
        model,
        toys.points(),
        batches,
        before_step=lambda *_: norms.append(clip(model.parameters(), 0.1).item()),
    )
    assert run.series("scale") == [65536] * 4
    assert run.series("grad_norm") == pytest.approx(norms, rel=5e-3)
    assert_weights(run.weights(), model, 1e-4)


@pytest.mark.parametrize("shared_memory", [True, False])
def test_one_ranks_overflow_is_everybodys(pool, tmp_path, shared_memory):
    import json

    config = job(
        step=toy("scaled_step", factor=1e6, only_rank=1),
        train={"steps": 3},
        distributed={
            "shared_memory": shared_memory,
            "workers": [{"device": "cpu", "precision": "bf16"}, {"device": "cpu", "precision": "fp16"}],
        },
    )
    run = pool.train(config, tmp_path / "run")
    assert_weights(run.weights(), seeded(toys.mlp), 0)
    (checkpoint,) = (run.folder / "checkpoints").iterdir()
    workers = json.loads((checkpoint / "state.json").read_text())["workers"]
    assert [worker["scaler"]["scale"] for worker in workers] == [8192, 8192]


@pytest.mark.parametrize("cast_model", [False, True])
def test_a_sum_past_fp16s_range_is_no_overflow(pool, tmp_path, cast_model):
    config = job(
        fp16(strategy="fixed", initial_scale=1),
        step=toy("sum_step", value=60000.0),
        optimizer={"name": "sgd", "lr": 1e-6},
        train={"steps": 1, "micro_batch_size": 2},
        precision={"cast_model": cast_model},
    )
    run = pool.train(config, tmp_path / "run")
    assert run.progress["skipped_steps"] == 0
    assert_weights(run.weights(), {name: w - 0.06 for name, w in seeded(toys.mlp).state_dict().items()})
