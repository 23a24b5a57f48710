import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.scripted_run import falling


def test_tensorboard_reads_the_run_back_without_the_lost_steps(scripted, track):
    scripted.start().train(40).train(60, lambda step: 9.0)
    assert track("failed", tensorboard=True) == []
    scripted.start(step=40).train(100).validate(1.5)
    assert track(tensorboard=True) == []
    board = EventAccumulator(str(scripted.folder.tensorboard)).Reload()
    assert [point.step for point in board.Scalars("train/loss")] == list(range(1, 101))
    assert [point.value for point in board.Scalars("train/loss")] == pytest.approx(
        list(map(falling, range(1, 101)))
    )
    assert [(point.step, point.value) for point in board.Scalars("val/loss")] == [(100, 1.5)]
    assert board.Scalars("speed/samples_per_second")[-1].value == pytest.approx(640)


def test_tensorboard_is_off_by_default(scripted, track):
    scripted.start().train(10)
    track()
    assert not scripted.folder.tensorboard.exists()
