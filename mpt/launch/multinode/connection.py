"""The connection between the first host's launcher and another's: signed JSON lines over TCP.

torchrun does not say why a remote worker failed, nor its output, and notices no cut link.

Each side sends a random challenge. The join token and both challenges give a key for each direction, which
signs every line together with its number. So the token never travels, and no line can be forged or replayed.
"""

import contextlib
import hmac
import itertools
import os
import queue
import secrets
import socket
import threading
import time
from collections.abc import Callable
from typing import Annotated, BinaryIO, Literal

from pydantic import BaseModel, Field, TypeAdapter

from mpt.config import Config
from mpt.launch.workers.state import GroupState
from mpt.runs.events import Ended
from mpt.worker.retry import MemoryRetry

TOKEN_VARIABLE = "MPT_JOIN_TOKEN"

_CHALLENGE_BYTES = 32
_SIGNATURE_BYTES = 64  # SHA-256, in hexadecimal
_HANDSHAKE_SECONDS = 10.0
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


class Start(BaseModel, defer_build=True):
    kind: Literal["start"] = "start"
    nnodes: int  # without the hosts whose workers are all left out
    node_rank: int  # among those
    port: int  # of torchrun's store
    address: str  # the first host's
    neighbours: int
    profile: bool
    retries: list[MemoryRetry]
    timeout: float
    resumed: Config | None  # the run's saved config, whose defaults may be those of an earlier release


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
Signer = Callable[[bytes], bytes]


class Connection:
    """Sends and receives messages in threads, so that a busy launcher is not taken for a lost one."""

    def __init__(self, sock: socket.socket, token: str, leading: bool) -> None:
        self.refused = False  # the other side has another token
        sock.settimeout(_HANDSHAKE_SECONDS)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.local_address: str = sock.getsockname()[0].removeprefix("::ffff:")
        self._socket = sock
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._heard_at = time.monotonic()
        self._reader = threading.Thread(target=self._read, args=(token, leading), daemon=True)
        self._reader.start()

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

    def _read(self, token: str, leading: bool) -> None:
        with contextlib.suppress(OSError, ValueError), self._socket.makefile("rb") as file:
            sign, expected = self._shake_hands(file, token, leading)
            self._socket.settimeout(None)
            threading.Thread(target=self._write, args=(sign,), daemon=True).start()
            messages: TypeAdapter[Message] = TypeAdapter(Message)
            while line := file.readline(_LONGEST_LINE):
                signature, content = line[:_SIGNATURE_BYTES], line[_SIGNATURE_BYTES:-1]
                if not hmac.compare_digest(signature, expected(content)):
                    break
                self._heard_at = time.monotonic()
                if content:
                    self._inbox.put(messages.validate_json(content))
        self._outbox.put(None)

    def _shake_hands(self, file: BinaryIO, token: str, leading: bool) -> tuple[Signer, Signer]:
        """Prove that both sides know the token. Returns the signers of this side and of the other."""
        own = secrets.token_bytes(_CHALLENGE_BYTES)
        self._socket.sendall(own)
        other = file.read(_CHALLENGE_BYTES)
        challenges = own + other if leading else other + own
        sign, expected = (_signer(token, bytes([side]) + challenges) for side in (leading, not leading))
        if not leading:
            self._socket.sendall(sign(b""))
        proof = file.read(_SIGNATURE_BYTES)
        known = hmac.compare_digest(proof, expected(b""))
        if leading:  # a stranger gets nothing to test guesses of the token against
            self._socket.sendall(sign(b"") if known else bytes(_SIGNATURE_BYTES))
        if not known:
            self.refused = len(proof) == _SIGNATURE_BYTES
            raise ConnectionError
        return sign, expected

    def _write(self, sign: Signer) -> None:
        with contextlib.suppress(OSError):
            while True:
                content = b""  # an empty line keeps the connection alive
                with contextlib.suppress(queue.Empty):
                    if (message := self._outbox.get(timeout=_KEEPALIVE_SECONDS)) is None:
                        self._socket.shutdown(socket.SHUT_WR)
                        return
                    content = message.model_dump_json().encode()
                self._socket.sendall(sign(content) + content + b"\n")


def _signer(token: str, context: bytes) -> Signer:
    """Return a function that signs the lines of one direction, in their order."""
    key, numbers = hmac.digest(os.fsencode(token), context, "sha256"), itertools.count()
    return lambda content: hmac.new(key, b"%d " % next(numbers) + content, "sha256").hexdigest().encode()
