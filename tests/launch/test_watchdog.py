from mpt.launch.watchdog import Watchdog
from mpt.launch.workers.state import WorkerState
from mpt.worker.heartbeat import Phase


def hangs(states, looks=range(100)):
    watchdog = Watchdog(timeout=10)
    return next((now for now in looks if watchdog.is_hung(states(now), now)), None)


def test_only_silence_without_an_excuse_is_a_hang():
    waiting = WorkerState(rank=0, phase=Phase.WAITING)
    working = WorkerState(rank=1, phase=Phase.WORKING)
    assert hangs(lambda now: [waiting, working]) == 10
    assert hangs(lambda now: [waiting, working.model_copy(update={"beats": min(now, 30)})]) == 40
    assert hangs(lambda now: [waiting, WorkerState(rank=1, phase=Phase.EXEMPT)]) is None
    assert hangs(lambda now: [waiting, working.model_copy(update={"at_prompt": True})]) is None
    assert hangs(lambda now: [working, WorkerState(rank=0, gone=True)]) == 10
    assert hangs(lambda now: [working], looks=[0, 1, 3600, 3601]) is None  # the whole job was suspended
