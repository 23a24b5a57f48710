"""Workers that each hold a copy of the model, and take the next batch as they come free."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, Generic, Self, TypeVar

from mpt.devices.kinds import is_host
from mpt.errors import InputError, MptError
from mpt.inference.request import say
from mpt.printing import PrintableStream
from mpt.redaction import remember, remembered
from mpt.worker.job import WorkerSpec

State = TypeVar("State")
Item = TypeVar("Item")
Result = TypeVar("Result")

MOST_AHEAD = 64  # results that wait in memory for an earlier one


class LeftOut(Exception):
    """Raised while a worker loads, if it cannot help by itself. Its message says why."""


@dataclass
class _Worker:
    spec: WorkerSpec
    process: BaseProcess
    pipe: Connection
    idle: bool = False
    ticket: tuple[int, int] | None = None  # the call to `map` and the item that it works on


class InferencePool(Generic[State]):
    """Each worker keeps the state that `load(spec)` returns, unless that raises `LeftOut`.

    With one worker, or if all the GPUs or all the workers are left out, this process does the work, on the
    state of `load(None)`, which may use all their devices together. With `first_alone`, the others load once
    the first has, so that downloads in users' code don't race.
    """

    def __init__(
        self, load: Callable[[WorkerSpec | None], State], specs: list[WorkerSpec], first_alone: bool = False
    ) -> None:
        self._load, self._specs, self._first_alone = load, specs, first_alone
        self._workers: list[_Worker] = []
        self._state: State | None = None
        self._calls, self._loaded = 0, False

    def __enter__(self) -> Self:
        if len(self._specs) > 1:
            context = multiprocessing.get_context("spawn")
            for spec in self._specs:
                ours, theirs = context.Pipe()
                process = context.Process(target=_serve, args=(theirs, remembered(), spec))
                process.start()
                theirs.close()
                self._workers.append(_Worker(spec, process, ours))
        return self

    def __exit__(self, *_: object) -> None:
        self._stop(list(self._workers))

    def call(self, function: Callable[[State, Item], Result], item: Item) -> Result:
        """`function(state, item)`, on whichever worker is free first."""
        return next(self.map(function, [item]))

    def map(self, function: Callable[[State, Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """`function(state, item)` for each item, in the items' order."""
        if not self._loaded:
            self._load_state()
        if self._workers:
            yield from self._map_on_workers(function, items)
            return
        for item in items:
            yield _run(function, self._state, item, self._specs[0])

    def _load_state(self) -> None:
        self._loaded, reasons, alone = True, dict[int, LeftOut](), int(self._first_alone)
        for turn in (self._workers[:alone], self._workers[alone:]):
            for worker in turn:
                _send(worker, self._load)
            while not all(worker.idle for worker in turn):
                reasons |= {id(worker): why for worker, why in self._receive() if isinstance(why, LeftOut)}
        cards = [worker for worker in self._workers if not is_host(worker.spec.device)]
        if all(id(worker) in reasons for worker in cards or self._workers):
            self._stop(list(self._workers))
            self._state = self._load(None)
        for worker in [worker for worker in self._workers if id(worker) in reasons]:
            say(f"info: a worker on {worker.spec.device} is left out, since {reasons[id(worker)]}.")
            self._stop([worker])

    def _stop(self, workers: list[_Worker]) -> None:
        for worker in workers:
            worker.process.kill()
        for worker in workers:
            worker.process.join()
            worker.pipe.close()
            self._workers.remove(worker)

    def _map_on_workers(
        self, function: Callable[[State, Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        self._calls += 1
        queue = enumerate(items)
        upcoming = next(queue, None)
        results: dict[tuple[int, int] | None, Result] = {}
        sent = delivered = 0
        while upcoming is not None or delivered < sent:
            for worker in self._workers:
                if worker.idle and upcoming is not None and sent - delivered < MOST_AHEAD:
                    worker.idle, worker.ticket = False, (self._calls, upcoming[0])
                    _send(worker, (function, upcoming[1]))
                    sent, upcoming = sent + 1, next(queue, None)
            results |= {worker.ticket: result for worker, result in self._receive()}
            while (self._calls, delivered) in results:
                yield results.pop((self._calls, delivered))
                delivered += 1

    def _receive(self) -> list[tuple[_Worker, Any]]:
        """Wait for some workers to finish loading or to return a result."""
        ready, results = wait([worker.pipe for worker in self._workers]), []
        for worker in (worker for worker in self._workers if worker.pipe in ready):
            try:
                result = worker.pipe.recv()
            except (EOFError, OSError):
                raise _lost(worker) from None
            if isinstance(result, MptError):
                raise result
            worker.idle = True
            results.append((worker, result))
        return results


def _post(pipe: Connection, message: object) -> None:
    # `send` would pass each tensor through shared memory, and keep a file descriptor open for it.
    pipe.send_bytes(pickle.dumps(message))


def _send(worker: _Worker, message: object) -> None:
    try:
        _post(worker.pipe, message)
    except OSError:
        raise _lost(worker) from None


def _lost(worker: _Worker) -> MptError:
    worker.process.join(5)
    code = worker.process.exitcode
    cause = (
        "was killed, probably for lack of memory" if code == -signal.SIGKILL else f"ended with status {code}"
    )
    return MptError(
        f"the worker on {worker.spec.device} {cause}. distributed.workers=1 holds one copy of the model."
    )


def _run(function: Callable[[Any, Any], Result], state: Any, item: Any, spec: WorkerSpec) -> Result:
    started = time.perf_counter()
    result = function(state, item)
    time.sleep((spec.slowdown - 1) * (time.perf_counter() - started))
    return result


def _serve(pipe: Connection, secrets: list[str], spec: WorkerSpec) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears it too, and ends its workers
    os.dup2(2, 1)  # standard output is for results, not for what users' code prints
    remember(secrets)
    sys.stdout = sys.stderr = PrintableStream(sys.stderr)
    with contextlib.suppress(EOFError, BrokenPipeError, ConnectionResetError):
        load = pipe.recv()
        try:
            state = load(spec)
            _post(pipe, None)
            while True:
                function, item = pipe.recv()
                _post(pipe, _run(function, state, item, spec))
        except LeftOut as reason:
            _post(pipe, reason)
            pipe.recv()  # until it is ended, since a closed pipe would say that it had failed
        except MptError as error:
            _post(pipe, (InputError if isinstance(error, InputError) else MptError)(str(error)))
        except Exception:
            _post(pipe, MptError(f"the worker on {spec.device} failed\n{traceback.format_exc().rstrip()}"))
