from mpt.worker.heartbeat import Heartbeat, Phase


def test_waiting_is_no_progress(tmp_path):
    launcher, worker = Heartbeat.create(tmp_path / "heartbeat"), Heartbeat(tmp_path / "heartbeat")
    for phase in (Phase.WORKING, Phase.WAITING, Phase.WAITING):
        worker.beat(phase)
    assert (launcher.beats, launcher.phase) == (1, Phase.WAITING)
