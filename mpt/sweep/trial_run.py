"""One trial of a sweep while it waits, runs and ends."""

import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path

from pydantic import TypeAdapter

from mpt.config import Config, Worker
from mpt.config.compare import differences, portable
from mpt.errors import InputError
from mpt.runs.events import Ended
from mpt.runs.folder import RunFolder
from mpt.runs.load import RunFollower, is_run
from mpt.runs.migration import read_run_config
from mpt.runs.units import listed
from mpt.sweep.grid import Trial
from mpt.sweep.inputs import InputFiles

_ROWS = 4096
_MAY_CHANGE = ("train.max_time", "distributed.", "checkpoint.every", "checkpoint.keep", "log.")


class TrialRun:
    """`status` is `waiting`, `running`, or how the trial ended."""

    def __init__(self, trial: Trial, sweep_dir: Path, inputs: InputFiles) -> None:
        self._inputs = inputs
        self.trial, self.folder = trial, RunFolder(sweep_dir / trial.name)
        self.status, self.error = ("waiting", "") if trial.config else ("failed", trial.problem)
        self._follower = RunFollower(self.folder, _ROWS)
        self.run = self._follower.run
        self._process: subprocess.Popen[bytes] | None = None
        self._worker: Worker | None = None
        self._signalled = False
        changed = inputs.changed_since_trained(trial.name, trial.config) if trial.config else []
        if trial.config and is_run(self.folder.path) and self.folder.config.exists():
            self.refresh()
            self._refuse_changes(trial.config, changed if self.run.step else [])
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
        if changed := self._inputs.changed_during_sweep(config):
            self.status = "failed"
            self.error = f"{listed(changed)} changed while the sweep ran, so this trial would not compare."
            return
        self._inputs.record(self.trial.name, config)
        distributed = config.distributed.model_copy(update={"workers": [worker]})
        self._result = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "mpt.sweep.process",
                str(self.folder.path),
                str(self.trial.config_file),
            ],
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
        if self._process is None:
            return True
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

    def _refuse_changes(self, config: Config, changed_files: list[str]) -> None:
        changed = differences(portable(read_run_config(self.folder.config)), portable(config))
        if keys := [*(key for key in changed if not key.startswith(_MAY_CHANGE)), *changed_files]:
            raise InputError(
                f"{self.folder.path} was trained with another {' and '.join(keys)}, so its result would not "
                "compare with new trials. Undo the change, or choose another --run-dir."
            )
