"""The launcher's signals, turned into requests that its loop acts on."""

import signal
import threading
import time
from types import FrameType
from typing import Any, Self

# Wrappers such as `uv run` pass on a Ctrl-C that the terminal has already sent to the whole group.
_ECHO_SECONDS = 0.05


class Signals:
    def __init__(self) -> None:
        self.stop = 0  # the signal that asked for a checkpoint and a stop
        self.urgent = False  # stop without the checkpoint
        self._stopped_at = 0.0
        self._save = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
            if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup's choice stands
                numbers.append(signal.SIGHUP)
            self._previous = {number: signal.signal(number, self._receive) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def take_save_request(self) -> bool:
        if requested := self._save:
            self._save = False
        return requested

    def _receive(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGUSR1:
            self._save = True
        elif not self.stop:
            self.stop = signal.SIGINT if number == signal.SIGINT else signal.SIGTERM
            self._stopped_at = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._stopped_at > _ECHO_SECONDS:
            self.urgent = True
