"""Finding why a launch ended, and which worker caused it, from the workers' last states."""

import dataclasses
import signal
from collections.abc import Sequence

from mpt.launch.workers.state import GroupState, WorkerState
from mpt.runs.events import Ended
from mpt.worker.heartbeat import Phase
from mpt.worker.job import Outcome

BAD_INPUT = 2
_TRAINING_ADVICE = ": lower train.micro_batch_size or use fewer workers."
_LOADING_ADVICE = (
    " while it loaded the data, the model or the optimizer's state, which no batch size changes. Use fewer "
    "workers on this host, train fewer weights (model.lora, model.freeze), or give the job more memory."
)


def root_cause(groups: Sequence[GroupState]) -> Ended:
    """Say how the workers ended. One failure causes others, so the most specific cause is tried first."""
    workers = [worker for group in groups for worker in group.workers]
    reported = sorted(((w.exit_report, w) for w in workers if w.exit_report), key=lambda pair: pair[0].time)
    for report, worker in reported:
        if report.kind == "bad_input":
            where = f"{worker.name}: " if worker.host and worker.rank else ""
            return dataclasses.replace(failed(where + report.message, worker.rank), exit_status=BAD_INPUT)
        if report.kind == "error":
            return failed(f"{worker.name} failed: {report.message}", worker.rank, report.traceback)
    for report, worker in reported:
        if worker.rank == 0 and report.outcome:  # it has written all there is to write
            return _from_outcome(report.outcome)
    for worker in workers:
        if worker.gone and worker.exit_report is None:
            return failed(f"{worker.name} {_describe_exit(worker)}", worker.rank, worker.stack)
    for group in groups:
        if group.failure:
            return failed(group.failure)
    for report, worker in reported:
        if report.kind == "peer_lost":
            return failed(f"{worker.name} lost its connection to the others: {report.message}", worker.rank)
    return failed("The workers ended without a result.")


def hang_cause(groups: Sequence[GroupState], timeout: float) -> Ended:
    alive = [worker for group in groups for worker in group.workers if not worker.ended]
    if not alive:
        return root_cause(groups)
    stuck = [w for w in alive if w.suspended] or [w for w in alive if w.phase != Phase.WAITING]
    silence = f"no progress for {timeout:g} s"
    if all(worker.phase == Phase.CONNECTING and not worker.suspended for worker in alive):
        message = f"NCCL hung as it started: {silence}. Try NCCL_P2P_DISABLE=1, or distributed.backend=gloo."
    elif not stuck:
        message = (
            f"Every worker is waiting for another, with {silence}. Either the network between them is down, "
            "or your code runs a collective on some ranks only."
        )
    else:
        names = ", ".join(worker.name for worker in stuck)
        what = "was suspended by a signal or a tracer" if stuck[0].suspended else "hung"
        message = f"{names} {what}: {silence}. If a step can take that long, raise distributed.timeout."
    stacks = [f"{worker.name}: {worker.stack}" for worker in stuck or alive if worker.stack]
    return failed(message, stuck[0].rank if stuck else None, "\n".join(stacks) or None)


def interrupted(number: int, how: str) -> Ended:
    message = f"Stopped by {signal.Signals(number).name} {how}."
    return Ended(status="interrupted", exit_status=128 + number, message=message)


def failed(message: str, rank: int | None = None, traceback: str | None = None) -> Ended:
    return Ended(status="failed", exit_status=1, message=message, rank=rank, traceback=traceback)


def _from_outcome(outcome: Outcome) -> Ended:
    match outcome.reason:
        case "signal":
            return interrupted(outcome.signal or signal.SIGTERM, "after a checkpoint")
        case "max_time":
            message = outcome.message or "Stopped at train.max_time, after a checkpoint."
            return Ended(status="interrupted", exit_status=75, message=message)
        case "diverged":
            return Ended(status="diverged", exit_status=3, message=outcome.message)
    return Ended(status="completed", exit_status=0, message=outcome.message)


def _describe_exit(worker: WorkerState) -> str:
    code = worker.exit_code
    if code is None:
        return "exited before its work was done."
    if code >= 0:
        return f"exited with status {code}. Its last output may say why."
    name = {number.value: number.name for number in signal.Signals}.get(-code, f"signal {-code}")
    if -code == signal.SIGKILL:
        advice = _LOADING_ADVICE if worker.phase == Phase.LOADING else _TRAINING_ADVICE
        return f"was killed by {name}. If nobody sent that, the kernel was out of memory{advice}"
    return f"was killed by {name}."
