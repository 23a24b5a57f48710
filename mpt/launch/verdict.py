"""Why a launch ended, and whose fault it was, from the workers' last states."""

import signal
from collections.abc import Sequence

from mpt.launch.state import CrewState
from mpt.runs.events import Ended
from mpt.worker.heartbeat import Phase
from mpt.worker.job import Outcome

BAD_INPUT = 2


def verdict(crews: Sequence[CrewState]) -> Ended:
    """One failure brings others in its train, so causes are tried from the most telling to the least."""
    workers = [worker for crew in crews for worker in crew.workers]
    spoken = sorted(((w.farewell, w) for w in workers if w.farewell), key=lambda pair: pair[0].time)
    for farewell, worker in spoken:
        if farewell.kind == "bad_input":
            where = f"{worker.name}: " if worker.host and worker.rank else ""
            return Ended(
                status="failed", exit_status=BAD_INPUT, message=where + farewell.message, rank=worker.rank
            )
        if farewell.kind == "error":
            return failed(f"{worker.name} failed: {farewell.message}", worker.rank, farewell.traceback)
    for farewell, worker in spoken:
        if worker.rank == 0 and farewell.outcome:  # it has written all there is to write
            return _orderly(farewell.outcome)
    for worker in workers:
        if worker.gone and worker.farewell is None:
            return failed(f"{worker.name} {_death(worker.exit_code)}", worker.rank, worker.stack)
    for crew in crews:
        if crew.failure:
            return failed(crew.failure)
    for farewell, worker in spoken:
        if farewell.kind == "peer_lost":
            return failed(f"{worker.name} lost its connection to the others: {farewell.message}", worker.rank)
    return failed("The workers ended without a result.")


def hang_verdict(crews: Sequence[CrewState], timeout: float) -> Ended:
    alive = [worker for crew in crews for worker in crew.workers if not worker.ended]
    if not alive:
        return verdict(crews)
    culprits = [w for w in alive if w.suspended] or [w for w in alive if w.phase != Phase.WAITING]
    silence = f"no progress for {timeout:g} s"
    if not culprits:
        message = (
            f"Every worker is waiting for another, with {silence}. Either the network between them is down, "
            "or your code runs a collective on some ranks only."
        )
    else:
        names = ", ".join(worker.name for worker in culprits)
        what = "was suspended by a signal or a tracer" if culprits[0].suspended else "hung"
        message = f"{names} {what}: {silence}. If a step can take that long, raise distributed.timeout."
    stacks = [f"{worker.name}: {worker.stack}" for worker in culprits or alive if worker.stack]
    return failed(message, culprits[0].rank if culprits else None, "\n".join(stacks) or None)


def interrupted(number: int, how: str) -> Ended:
    message = f"Stopped by {signal.Signals(number).name} {how}."
    return Ended(status="interrupted", exit_status=128 + number, message=message)


def failed(message: str, rank: int | None = None, traceback: str | None = None) -> Ended:
    return Ended(status="failed", exit_status=1, message=message, rank=rank, traceback=traceback)


def _orderly(outcome: Outcome) -> Ended:
    match outcome.reason:
        case "signal":
            return interrupted(outcome.signal or signal.SIGTERM, "after a checkpoint")
        case "max_time":
            message = outcome.message or "Stopped at train.max_time, after a checkpoint."
            return Ended(status="interrupted", exit_status=75, message=message)
        case "diverged":
            return Ended(status="diverged", exit_status=3, message=outcome.message)
    return Ended(status="completed", exit_status=0, message=outcome.message)


def _death(code: int | None) -> str:
    if code is None:
        return "exited before its work was done."
    if code >= 0:
        return f"exited with status {code}. Its last output may say why."
    name = {number.value: number.name for number in signal.Signals}.get(-code, f"signal {-code}")
    if -code == signal.SIGKILL:
        return (
            f"was killed by {name}. If nobody sent that, the kernel was out of memory: "
            "lower train.micro_batch_size or use fewer workers."
        )
    return f"was killed by {name}."
