"""Running the real `mpt` command in tests."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil

MPT = str(Path(sys.executable).with_name("mpt"))
PATIENCE = 300.0  # seconds; only a test that is going to fail waits this long
_MARK = "MPT_TEST_COMMAND"


def run_mpt(*arguments, cwd=None, env=None, status=0, timeout=PATIENCE):
    """Run to the end, and check the exit status (unless None) and that no process is left."""
    with Command(*arguments, cwd=cwd, env=env) as command:
        return command.wait(status, timeout)


class Command:
    """`mpt ARGUMENTS` in the background, in a process group of its own, as a shell would start it."""

    def __init__(self, *arguments, cwd=None, env=None, program=(MPT,), **streams):
        self._mark = uuid.uuid4().hex
        self._folder = tempfile.TemporaryDirectory()
        self._stdout, self._stderr = Path(self._folder.name, "out"), Path(self._folder.name, "err")
        with self._stdout.open("wb") as out, self._stderr.open("wb") as err:
            self.process = subprocess.Popen(
                [*program, *map(str, arguments)],
                cwd=cwd,
                env=os.environ | {_MARK: self._mark} | (env or {}),
                start_new_session=True,
                **{"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err} | streams,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.stdout, self.stderr = self._read()
        self._folder.cleanup()

    @property
    def output(self):
        """Both streams, so far."""
        return "".join(self._read())

    def wait(self, status=0, timeout=PATIENCE):
        self.process.wait(timeout)
        self.stdout, self.stderr = self._read()
        self.returncode = self.process.returncode
        assert status in (None, self.returncode), f"exit {self.returncode}, not {status}:\n{self.output}"
        if self.returncode >= 0:
            assert not self.processes(), "processes outlived the command"
        return self

    def wait_until(self, condition, timeout=PATIENCE):
        """Wait for `condition()`, and fail if the command ends first."""

        def holds():
            ended = self.process.poll() is not None
            result = condition()
            assert result or not ended, f"exit {self.process.returncode} came too early:\n{self.output}"
            return result

        return wait_until(holds, timeout)

    def processes(self):
        """Every living process that came from this command, orphans included."""
        return [process for process, environment in _environments() if environment.get(_MARK) == self._mark]

    def worker(self, rank):
        ranked = [
            p for p, env in _environments() if (env.get(_MARK), env.get("RANK")) == (self._mark, str(rank))
        ]
        return next(process for process in ranked if process.parent() not in ranked)

    def _read(self):
        if not self._stdout.exists():
            return self.stdout, self.stderr
        return self._stdout.read_text(errors="replace"), self._stderr.read_text(errors="replace")


def wait_until(condition, timeout=PATIENCE):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {timeout} s"
        time.sleep(0.05)
    return result


def read_report(run_dir):
    return json.loads((Path(run_dir) / "report.json").read_text())


def read_events(run_dir, kind):
    """The run's whole events of one kind, such as "note", oldest first."""
    events = []
    for path in Path(run_dir).glob("events/*.jsonl"):
        lines = path.read_text().split("\n")[:-1]
        events += [json.loads(line) for line in lines if line.startswith(f'{{"event":"{kind}"')]
    return sorted(events, key=lambda event: event["time"])


def _environments():
    for process in psutil.process_iter():
        try:
            yield process, process.environ()
        except psutil.Error:
            continue
