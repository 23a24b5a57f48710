import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mpt.config import parse_config
from mpt.runs.reader import EventReader
from mpt.runs.trackers.forwarder import EventForwarder
from tests.support.scripted_run import falling


def forward(scripted, reader, **log):
    config = parse_config(
        {"model": {"name": "mlp"}, "data": {"train": "data:train"}, "log": log}, scripted.folder.path
    )
    forwarder = EventForwarder(scripted.folder, config, pytest.fail)
    for event in reader.read():
        forwarder.write(event)
    forwarder.close()


def test_tensorboard_reads_the_run_back_without_the_lost_steps(scripted):
    reader = EventReader(scripted.folder.worker_events)
    forward(scripted.start().train(40).train(60, lambda step: 9.0), reader, tensorboard=True)
    forward(scripted.start(step=40).train(100).validate(1.5), reader, tensorboard=True)
    board = EventAccumulator(str(scripted.folder.tensorboard)).Reload()
    assert [point.step for point in board.Scalars("train/loss")] == list(range(1, 101))
    assert [point.value for point in board.Scalars("train/loss")] == pytest.approx(
        list(map(falling, range(1, 101)))
    )
    assert [(point.step, point.value) for point in board.Scalars("val/loss")] == [(100, 1.5)]
    assert board.Scalars("speed/samples_per_second")[-1].value == pytest.approx(640)


def test_tensorboard_is_off_by_default(scripted):
    forward(scripted.start().train(10), EventReader(scripted.folder.worker_events))
    assert not scripted.folder.tensorboard.exists()
