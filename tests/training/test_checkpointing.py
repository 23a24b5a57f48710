import pytest
from safetensors.torch import load_file

from mpt.checkpoint import store
from mpt.training.checkpointing import is_worth_saving
from tests.support import toys
from tests.support.oracle import assert_weights, in_order, job, plain_loop, seeded, toy


def failing(key, order, workers=1):
    own = {"target": f"tests.support.failing:{key}", "args": {"order": str(order)}}
    return job(
        {key: own},
        data={"val": toy("points", size=6, seed=1)},
        train={"eval_every": 4},
        distributed={"workers": workers},
    )


def after(steps):
    model = seeded(toys.mlp)
    plain_loop(model, toys.points(), in_order()[:steps])
    return model


@pytest.mark.parametrize("key", ["eval_step", "metrics", "preview"])
@pytest.mark.parametrize(("passed", "step"), [(1, 8), (2, 10)])
def test_a_failure_after_training_loses_none_of_it(pool, tmp_path, key, passed, step):
    order, folder = tmp_path / "order", tmp_path / "run"
    order.write_text("pass " * passed + "fail")
    with pytest.raises(RuntimeError, match="my own mistake"):
        pool.train(failing(key, order), folder)
    newest, _ = store.newest_whole(folder / "checkpoints")
    assert_weights(load_file(newest / "model.safetensors"), after(step))
    assert (folder / "model.safetensors").exists() == (step == 10)
    resumed = pool.train(failing(key, order), folder, resume=True)
    assert resumed.series("step") == list(range(1, 11))
    assert {event["step"] for event in resumed.events("validated")} == {4, 8, 10}
    assert_weights(resumed.weights(), after(10))


def test_a_validated_step_is_written_once_and_keeps_its_score(pool, tmp_path):
    order, folder = tmp_path / "order", tmp_path / "run"
    order.write_text("")
    run = pool.train(failing("preview", order, workers=2), folder)
    scores = {event["step"]: event["metrics"]["val_loss"] for event in run.events("validated")}
    kept = store.manifests(folder / "checkpoints")
    assert [path.name for path in kept] == ["000002-step-8", "000003-step-10"]
    assert all(manifest.score == scores[manifest.step] for manifest in kept.values())
    assert all(store.is_whole(path) and store.read_state(path)["validated"] for path in kept)


def test_saving_before_validations_pushes_out_no_checkpoint_that_was_asked_for(pool, tmp_path):
    config = job(
        data={"val": toy("points", size=6)},
        train={"eval_every": 1},
        checkpoint={"every": 4, "keep": 3, "best": None},
    )
    folder = pool.train(config, tmp_path / "run").folder / "checkpoints"
    assert [store.read_state(path)["step"] for path in sorted(folder.iterdir())] == [4, 8, 10]


@pytest.mark.parametrize(("unsaved", "cost", "worth"), [(0.1, 0.2, True), (60, 20, False), (200, 20, True)])
def test_only_a_slow_save_of_little_work_is_passed_over(unsaved, cost, worth):
    assert is_worth_saving(unsaved, cost) == worth
