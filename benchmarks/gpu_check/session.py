"""What a check is, and running checks within a time limit so that one's failure never hides the rest."""

import contextlib
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import psutil

ROOT = Path(__file__).parents[2]
OUTPUT_KEPT = 3000  # characters from the end of a failed command's output

Status = Literal["passed", "failed", "skipped", "not run"]


@dataclass
class Result:
    """`skipped` is for a check that does not apply to this machine; `not run`, for one that had no time."""

    status: Status
    summary: str
    figures: dict[str, Any] = field(default_factory=dict)
    output: str = ""
    seconds: float = 0.0


class CommandFailed(Exception):
    def __init__(self, summary: str, output: str) -> None:
        super().__init__(summary)
        self.output = output[-OUTPUT_KEPT:]


@dataclass
class Session:
    """The machine under test. In a rehearsal, its CPU stands in for a card, with small models."""

    devices: list[str]
    precisions: frozenset[str]  # that every device has instructions for
    folder: Path  # for temporary files
    deadline: float  # by time.monotonic()
    rehearsal: bool = False
    baselines: dict[Any, Any] = field(default_factory=dict)  # plain loops' results, which checks share
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def new_path(self, suffix: str = "") -> Path:
        return self.folder / f"{next(self._numbers)}{suffix}"

    def python(self, *arguments: object, limit: float = 90, allow_failure: bool = False) -> str:
        """Run Python in the repository's root, and return its standard output.

        It is killed, with all that it started, after `limit` seconds or at the session's deadline.
        """
        limit = min(limit, self.deadline - time.monotonic())
        out, errors = self.new_path(".out"), self.new_path(".err")
        environment = {**os.environ, "HF_HUB_OFFLINE": "1", "MPT_CACHE_DIR": str(self.folder / "cache")}
        with out.open("w") as stdout, errors.open("w") as stderr:
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=ROOT,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
            )
        problem = None
        try:
            if process.wait(limit) and not allow_failure:
                problem = f"ended with status {process.returncode}"
        except subprocess.TimeoutExpired:
            problem = f"was stopped after {limit:.0f} s"
        finally:
            _kill_with_children(process)
        if problem:
            raise CommandFailed(problem, out.read_text(errors="replace") + errors.read_text(errors="replace"))
        return out.read_text(errors="replace")

    def mpt(self, *arguments: object, limit: float = 90, allow_failure: bool = False) -> str:
        entry = "from mpt_cli.main import main; main()"
        return self.python("-c", entry, *arguments, limit=limit, allow_failure=allow_failure)


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[Session], Result]


def run_checks(checks: Sequence[Check], session: Session) -> Iterator[tuple[str, Result]]:
    """Each check's name and result, as it ends."""
    for check in checks:
        start = time.monotonic()
        if start >= session.deadline:
            yield check.name, Result("not run", "no time was left; raise --minutes, or pick it with --only")
            continue
        try:
            result = check.run(session)
        except CommandFailed as failure:
            result = Result("failed", f"its command {failure}", output=failure.output)
        except Exception as error:
            result = Result("failed", f"{type(error).__name__}: {error}")
        result.seconds = round(time.monotonic() - start, 1)
        yield check.name, result


def _kill_with_children(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is not None:
        return
    with contextlib.suppress(psutil.NoSuchProcess):
        for child in psutil.Process(process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
    process.kill()
    process.wait()
