import pytest

from mpt.worker.retry import RetryNeeded
from tests.support import toys
from tests.support.oracle import job, loss_of, plain_loop, seeded, toy


def cramped(room):
    step = {"target": "tests.support.failing:cramped_step", "args": {"room": room, "cramped_rank": 1}}
    return job(eval_step=step, data={"val": toy("points", size=23, seed=1)}, train={"eval_batch_size": 8})


def test_a_validation_that_runs_out_of_memory_takes_smaller_passes(pool, tmp_path):
    run = pool.train(cramped(3), tmp_path / "run")
    model = seeded(toys.mlp)
    plain_loop(model, toys.points())
    assert run.metrics["val_loss"] == pytest.approx(
        loss_of(model, toys.points(23, 1), range(23)).item(), 1e-5
    )
    fixes = [note["fix"] for note in run.notes("validation-memory")]
    assert fixes == ["train.eval_batch_size=4", "train.eval_batch_size=2"]  # and the second starts there


def test_a_sample_that_never_fits_ends_the_run_after_a_checkpoint(pool, tmp_path):
    with pytest.raises(RetryNeeded, match="in validation, even on one sample"):
        pool.train(cramped(0), tmp_path / "run")
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["000001-step-5"]
