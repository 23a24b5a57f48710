"""This host's worker group: starting it with torchrun, polling it, and killing it."""

import codecs
import contextlib
import fcntl
import json
import os
import re
import signal
import time
from collections.abc import Callable, Sequence

import psutil

from mpt.launch.signals import Signals
from mpt.launch.workers.processes import is_alive, kill_processes
from mpt.launch.workers.state import GroupState, WorkerState
from mpt.launch.workers.torchrun import EXIT_CODES_FILE, LOG_FILE, Rendezvous, start_torchrun
from mpt.redaction import redact, redact_stream
from mpt.worker.heartbeat import JOB_FILE, Heartbeat, WorkerFiles
from mpt.worker.job import ExitReport, Job

_PIPE_BYTES = 2**20
_PROMPT = re.compile(r"(\(Pdb\+*\)|ipdb>|>>>) (\x1b\[[0-9;?]*[A-Za-z])*\Z")


class _Worker:
    """The launcher's end of one worker's files."""

    def __init__(self, files: WorkerFiles, host: str | None) -> None:
        self.files = files
        self.heartbeat = Heartbeat.create(files.heartbeat)
        self.pid: int | None = None
        self.state = WorkerState(rank=files.local_rank, host=host)
        os.mkfifo(files.output)
        self.pipe = os.open(files.output, os.O_RDWR | os.O_NONBLOCK)
        with contextlib.suppress(AttributeError, OSError):
            fcntl.fcntl(self.pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""  # output that may be the start of a credential

    def update(self) -> str:
        """Bring `state` up to date, and return new output."""
        state = self.state
        if self.pid is None and not self._identify():
            return ""
        # In this order, a worker that reports and then exits is never taken for one that was killed.
        state.gone = state.gone or not is_alive(self.pid or 0)
        if state.exit_report is None and self.files.exit_report.exists():
            report = state.exit_report = ExitReport.model_validate_json(self.files.exit_report.read_bytes())
            report.message = redact(report.message)
            report.traceback = report.traceback and redact(report.traceback)
        text = self.read()
        if self.heartbeat.beats != state.beats:
            state.at_prompt = False
        if _PROMPT.search(text[-64:]):
            state.at_prompt = True
        state.beats, state.phase = self.heartbeat.beats, self.heartbeat.phase
        return text

    def read(self, last: bool = False) -> str:
        """Return new output, without credentials."""
        text = ""
        with contextlib.suppress(BlockingIOError):
            text = self._decoder.decode(os.read(self.pipe, _PIPE_BYTES))
        text, self._held = redact_stream(self._held + text)
        return text + self._held if last else text

    def ask_for_stack(self) -> bool:
        if self.pid is None or self.state.ended or not self.files.stack.exists():
            return False
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            self.state.suspended = process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
            process.send_signal(signal.SIGUSR2)
        # A suspended worker is left so. Woken, it would end the hang before the hang is described.
        return not self.state.suspended

    def stack(self) -> str | None:
        """The main thread's stack, which faulthandler writes last."""
        with contextlib.suppress(FileNotFoundError):
            dump = self.files.stack.read_text(errors="replace")
            threads = re.findall(r"\(most recent call first\):\n((?:  .*\n)+)", dump)
            if threads:
                return "Stack (most recent call last):\n" + "\n".join(threads[-1].splitlines()[::-1]) + "\n"
        return None

    def _identify(self) -> bool:
        line = self.files.identity.read_text() if self.files.identity.exists() else ""
        if line.endswith("\n"):
            self.pid, self.state.rank, self.state.world_size = map(int, line.split())
        return self.pid is not None


class LocalWorkerGroup:
    def __init__(
        self,
        job: Job,
        worker: Sequence[str],
        signals: Signals,
        rendezvous: Rendezvous | None = None,
        host: str | None = None,
    ) -> None:
        job.scratch.mkdir()
        (job.scratch / JOB_FILE).write_text(job.model_dump_json(), encoding="utf-8")
        self._scratch = job.scratch
        self._signals = signals
        self._host = host
        self._workers = [_Worker(WorkerFiles(job.scratch, index), host) for index in range(len(job.workers))]
        self._torchrun = start_torchrun(job, worker, rendezvous)

    def poll(self) -> GroupState:
        save = self._signals.take_save_request()
        torchrun_ended = self._torchrun.poll() is not None
        sent_to_workers = max(worker.heartbeat.stop_signal for worker in self._workers)
        output = []
        for worker in self._workers:
            if self._signals.stop:
                worker.heartbeat.request_stop(self._signals.stop)
            if save:
                worker.heartbeat.request_save()
            if text := worker.update():
                output.append((worker.state.rank, text))
        states = [worker.state.model_copy() for worker in self._workers]
        known = all(worker.pid for worker in self._workers)
        any_gone = any(state.gone for state in states)
        orphaned = torchrun_ended and not any_gone
        return GroupState(
            workers=states if known else [],
            output=output,
            # Once a worker is gone torchrun sends the rest a SIGTERM, which is no request to stop.
            stop_signal=self._signals.stop or (0 if any_gone else sent_to_workers),
            failure=self._torchrun_failure() if orphaned or (torchrun_ended and not known) else None,
        )

    def kill(self, stacks: bool = False) -> GroupState:
        if stacks:
            asked = [worker for worker in self._workers if worker.ask_for_stack()]
            _wait_until(lambda: all(worker.stack() for worker in asked), seconds=2)
            time.sleep(0.1)  # a dump is written a line at a time
        state = self.poll()
        for worker, final in zip(self._workers, state.workers, strict=False):
            final.stack = worker.stack()
            if final.gone and final.exit_report is None:
                final.exit_code = self._exit_code(worker.pid or 0)
        self._torchrun.kill()
        kill_processes(self._scratch)
        self._torchrun.wait()
        for worker in self._workers:
            if text := worker.read(last=True):
                state.output.append((worker.state.rank, text))
            os.close(worker.pipe)
        return state

    def _exit_code(self, pid: int) -> int | None:
        for worker in self._workers:  # torchrun says nothing until every worker has gone
            if worker.pid and not worker.state.gone:
                with contextlib.suppress(OSError):
                    os.killpg(worker.pid, signal.SIGKILL)
        codes = self._scratch / EXIT_CODES_FILE
        _wait_until(lambda: self._torchrun.poll() is not None or codes.exists(), seconds=5)
        return json.loads(codes.read_text()).get(str(pid)) if codes.exists() else None

    def _torchrun_failure(self) -> str:
        where = f" on {self._host}" if self._host else ""
        code = self._torchrun.returncode
        how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        log = (self._scratch / LOG_FILE).read_text(errors="replace")
        return "\n".join([f"torchrun{where} {how}.", *log.splitlines()[-5:]])


def _wait_until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
