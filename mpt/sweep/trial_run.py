"""One trial of a sweep while it waits, runs and ends."""

import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from mpt.config import Worker, load_config
from mpt.config.compare import differences, portable
from mpt.errors import InputError
from mpt.runs.events import Ended
from mpt.runs.folder import RunFolder
from mpt.runs.load import RunFollower, is_run
from mpt.sweep.grid import Trial

_ROWS = 4096
_MAY_CHANGE = ("train.max_time", "distributed.", "checkpoint.every", "checkpoint.keep", "log.")


class TrialRun:
    """`status` is `waiting`, `running`, or how the trial ended."""

    def __init__(self, trial: Trial, sweep_dir: Path) -> None:
        self.trial, self.folder = trial, RunFolder(sweep_dir / trial.name)
        self.status, self.error = ("waiting", "") if trial.config else ("failed", trial.problem)
        self._follower = RunFollower(self.folder, _ROWS)
        self.run = self._follower.run
        self._process: subprocess.Popen[bytes] | None = None
        self._worker: Worker | None = None
        self._signalled = False
        if trial.config and is_run(self.folder.path) and self.folder.config.exists():
            self._refuse_changes(portable(trial.config))
            self.refresh()
            if self.run.status in ("completed", "diverged"):  # any other trial goes on, or is tried again
                self.status = self.run.status

    @property
    def device(self) -> str | None:
        """Where it runs or last ran."""
        worker = self._worker or (self.run.started.workers[0] if self.run.started else None)
        if worker is None:
            return None
        return worker.device + (f" (simulated slowdown {worker.slowdown:g})" if worker.slowdown != 1 else "")

    def refresh(self) -> None:
        for _ in self._follower.poll():
            pass

    def start(self, worker: Worker) -> None:
        config = self.trial.config
        assert config is not None
        distributed = config.distributed.model_copy(update={"workers": [worker]})
        self._result = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "mpt.sweep.process", str(self.folder.path)],
            stdin=subprocess.PIPE,
            stdout=self._result,
            stderr=subprocess.DEVNULL,  # what workers print is in the trial's logs/
            start_new_session=True,
        )
        self.status, self._worker = "running", worker
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):  # `poll` reports a process that has died
            self._process.stdin.write(
                f"{config.model_copy(update={'distributed': distributed}).model_dump_json()}\n".encode()
            )
            self._process.stdin.flush()

    def poll(self) -> bool:
        """Whether the trial's process has ended."""
        assert self._process is not None
        if (code := self._process.poll()) is None:
            return False
        with contextlib.suppress(OSError):
            self._process.communicate()
        try:
            with self._result as printed:
                printed.seek(0)
                ended = TypeAdapter(Ended).validate_json(printed.read())
            self.status, self.error = ended.status, "" if ended.status == "completed" else ended.message
        except ValueError:
            self.status = "interrupted" if self._signalled else "failed"
            self.error = f"Its launcher ended with status {code}."
        # A refused launch is rolled back, which a reader of growing files cannot follow.
        self._follower = RunFollower(self.folder, _ROWS)
        self.run = self._follower.run
        self.refresh()
        return True

    def send_signal(self, number: int) -> None:
        if self._process:
            self._signalled = True
            self._process.send_signal(number)

    def _refuse_changes(self, wanted: dict[str, Any]) -> None:
        changed = differences(portable(load_config(self.folder.config)), wanted)
        if keys := [key for key in changed if not key.startswith(_MAY_CHANGE)]:
            raise InputError(
                f"{self.folder.path} was trained with another {' and '.join(keys)}, so its result would not "
                "compare with new trials. Undo the change, or choose another --run-dir."
            )
