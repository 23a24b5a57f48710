"""The files through which a worker and its launcher talk. None needs the worker's GIL to be read."""

import mmap
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

SCRATCH_VARIABLE = "MPT_SCRATCH"
JOB_FILE = "job.json"


class Phase(IntEnum):
    LOADING = 0  # building the data, the model and its state, which may take any time
    WORKING = 1
    WAITING = 2  # in a collective, so the blame for a hang is another worker's
    EXEMPT = 3  # may take any time too: the dry run, a compilation, a preview, a checkpoint
    CONNECTING = 4  # starting NCCL


@dataclass(frozen=True)
class WorkerFiles:
    scratch: Path
    local_rank: int

    def _file(self, kind: str) -> Path:
        return self.scratch / f"{kind}-{self.local_rank}"

    @property
    def identity(self) -> Path:
        """One line, `PID RANK WORLD_SIZE`, written before Python starts."""
        return self._file("identity")

    @property
    def output(self) -> Path:
        """A named pipe."""
        return self._file("output")

    @property
    def heartbeat(self) -> Path:
        return self._file("heartbeat")

    @property
    def stack(self) -> Path:
        return self._file("stack")

    @property
    def exit_report(self) -> Path:
        return self._file("exit_report")


class Heartbeat:
    """Four words of shared memory. The worker writes the first two; either side may write the others."""

    _BEATS, _PHASE, _STOP, _SAVES = range(4)

    def __init__(self, path: Path) -> None:
        with path.open("r+b") as file:
            self._words = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")

    @classmethod
    def create(cls, path: Path) -> "Heartbeat":
        path.write_bytes(bytes(4 * 8))
        return cls(path)

    def beat(self, phase: Phase) -> None:
        words = self._words
        words[self._PHASE] = phase
        if phase is not Phase.WAITING:  # however often it is said, waiting is no progress
            words[self._BEATS] += 1

    def request_stop(self, signal: int) -> None:
        self._words[self._STOP] = self.stop_signal or signal

    def request_save(self) -> None:
        self._words[self._SAVES] += 1

    @property
    def beats(self) -> int:
        return self._words[self._BEATS]

    @property
    def phase(self) -> Phase:
        return Phase(self._words[self._PHASE])

    @property
    def stop_signal(self) -> int:
        return self._words[self._STOP]

    @property
    def save_requests(self) -> int:
        return self._words[self._SAVES]
