"""The connection between the first host's launcher and another's: JSON lines over TCP, unauthenticated.

torchrun does not say why a remote worker failed, nor its output, and notices no cut link.
"""

import contextlib
import queue
import socket
import threading
import time
from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter

from mpt.launch.workers.state import GroupState
from mpt.runs.events import Ended
from mpt.worker.retry import MemoryRetry

_KEEPALIVE_SECONDS = 0.25
_LONGEST_LINE = 2**26


class Hello(BaseModel):
    kind: Literal["hello"] = "hello"
    version: str
    nnodes: int
    node_rank: int
    host: str
    cores: str  # equal for launchers that compete for the same cores
    workers: int


class Start(BaseModel):
    kind: Literal["start"] = "start"
    nnodes: int  # without the hosts whose workers are all left out
    node_rank: int  # among those
    port: int  # of torchrun's store
    address: str  # the first host's
    neighbours: int
    profile: bool
    retries: list[MemoryRetry]
    timeout: float


class Report(BaseModel):
    kind: Literal["report"] = "report"
    state: GroupState
    final: bool = False


class Kill(BaseModel):
    kind: Literal["kill"] = "kill"
    stacks: bool


class End(BaseModel):
    kind: Literal["end"] = "end"
    ended: Ended


Message = Annotated[Hello | Start | Report | Kill | End, Field(discriminator="kind")]


class Connection:
    """Sends and receives messages in threads, so that a busy launcher is not taken for a lost one."""

    def __init__(self, sock: socket.socket) -> None:
        sock.settimeout(None)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.local_address: str = sock.getsockname()[0].removeprefix("::ffff:")
        self._socket = sock
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._heard_at = time.monotonic()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        threading.Thread(target=self._write, daemon=True).start()

    def send(self, message: Message) -> None:
        self._outbox.put(message)

    def receive(self, seconds: float = 0.0) -> Message | None:
        try:
            return self._inbox.get(timeout=seconds)
        except queue.Empty:
            return None

    def why_lost(self, timeout: float) -> str | None:
        """Why the other side counts as lost, once all that it said has been received."""
        if not self._reader.is_alive() and self._inbox.empty():
            return "its launcher was stopped or killed"
        # Short of the timeout, so that a cut link is named before the watchdog sees a hang.
        limit = max(0.6 * timeout, 4 * _KEEPALIVE_SECONDS)
        if time.monotonic() - self._heard_at > limit:
            return f"nothing heard for {limit:.3g} s, so the link is cut or the host is down"
        return None

    def close(self, linger: float = 1.0) -> None:
        """Close once the peer has, or after `linger` seconds: a reset could lose our last message."""
        self._outbox.put(None)
        self._reader.join(linger)
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _read(self) -> None:
        messages: TypeAdapter[Message] = TypeAdapter(Message)
        with contextlib.suppress(OSError, ValueError), self._socket.makefile("rb") as file:
            while line := file.readline(_LONGEST_LINE):
                self._heard_at = time.monotonic()
                if line.strip():
                    self._inbox.put(messages.validate_json(line))
        self._outbox.put(None)

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                try:
                    message = self._outbox.get(timeout=_KEEPALIVE_SECONDS)
                except queue.Empty:
                    self._socket.sendall(b"\n")
                    continue
                if message is None:
                    self._socket.shutdown(socket.SHUT_WR)
                    return
                self._socket.sendall(message.model_dump_json().encode() + b"\n")
