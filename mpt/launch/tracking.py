"""Starting and ending the processes of a run's experiment trackers."""

import contextlib
import importlib.util
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from mpt.config import Config
from mpt.errors import InputError
from mpt.extras import require
from mpt.launch.signals import Signals
from mpt.launch.workers.torchrun import IGNORING_SIGNALS
from mpt.redaction import redact
from mpt.runs.events import Note, Status
from mpt.runs.folder import RunFolder
from mpt.runs.trackers.process import TrackerJob
from mpt.worker.heartbeat import SCRATCH_VARIABLE

FINISH_SECONDS = 30.0
_QUIET_SECONDS = 5.0


def check_trackers(config: Config) -> Iterator[Note]:
    """Refuse a tracker whose client is not installed."""
    for name in config.log.trackers:
        if name != "target" and importlib.util.find_spec(name) is None:
            try:
                require(name, name, f"log.{name}")
            except InputError as error:
                if name != "tensorboard":  # released configs that ask for it train without it
                    raise
                yield Note(severity="warning", code="missing-extra", message=str(error))


class TrackerProcesses:
    """One process for each tracker, so that none can stop, slow or crash the run or another tracker."""

    def __init__(self, config: Config, folder: RunFolder, scratch: Path, signals: Signals) -> None:
        self._config, self._folder, self._scratch = config, folder, scratch
        self._signals = signals
        self._printed = scratch / "log-target-output"
        self._read_bytes = 0
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def start(self) -> None:
        """Start those that have not been started."""
        for name in self._config.log.trackers:
            if name not in self._processes and (name == "target" or importlib.util.find_spec(name)):
                with open(self._printed if name == "target" else os.devnull, "wb") as output:
                    self._processes[name] = subprocess.Popen(
                        [*IGNORING_SIGNALS, sys.executable, "-u", "-P", "-m", "mpt.runs.trackers.process"],
                        stdin=subprocess.PIPE,
                        stdout=output,
                        stderr=output,
                        env=os.environ | {SCRATCH_VARIABLE: str(self._scratch)},  # so it dies with the launch
                        start_new_session=True,
                    )
                self._send(
                    name,
                    TrackerJob(name=name, run_dir=self._folder.path, config=self._config).model_dump_json(),
                )

    def output(self) -> str:
        """The whole lines that `log.target` has printed since the last call."""
        if "target" not in self._processes:
            return ""
        with self._printed.open("rb") as file:
            file.seek(self._read_bytes)
            lines = b"".join(file.read().rpartition(b"\n")[:2])
        self._read_bytes += len(lines)
        return redact(lines.decode(errors="replace"))

    def finish(
        self, status: Status, say: Callable[[str], None], seconds: float = FINISH_SECONDS
    ) -> list[Note]:
        """Let the trackers send their last rows, and warn of each that does not in time."""
        for name in self._processes:
            self._send(name, status)
        began, stop, said = time.monotonic(), self._signals.stop, False
        while busy := [f"log.{name}" for name, process in self._processes.items() if process.poll() is None]:
            waited = time.monotonic() - began
            if waited > seconds or self._signals.urgent or self._signals.stop != stop:
                break
            if waited > _QUIET_SECONDS and not said:
                say(f"Waiting up to {seconds:g} s for {' and '.join(busy)}. Ctrl-C skips this.")
                said = True
            time.sleep(0.02)
        notes = []
        for name, process in self._processes.items():
            if (code := process.poll()) != 0:
                what = "had not finished, and was stopped" if code is None else f"ended with status {code}"
                message = f"log.{name}: its process {what}, so it may lack the last rows."
                notes.append(Note(severity="warning", code="tracker", message=message))
            process.kill()
            with contextlib.suppress(OSError):
                process.communicate()
        return notes

    def _send(self, name: str, line: str) -> None:
        if pipe := self._processes[name].stdin:
            with contextlib.suppress(OSError):
                pipe.write(f"{line}\n".encode())
                pipe.flush()
