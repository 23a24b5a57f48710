"""The first host's view of the others."""

import contextlib
import socket
import time
from typing import Self

from mpt.config import Config
from mpt.errors import InputError, MptError
from mpt.launch.cluster import Cluster, arrival_seconds, is_loopback, node_name
from mpt.launch.screen import Screen
from mpt.launch.signals import Signals
from mpt.launch.state import CrewState
from mpt.launch.torchrun import Rendezvous
from mpt.launch.verdict import failed
from mpt.launch.wire import End, Halt, Hello, Report, Start, Wire
from mpt.runs.events import Ended


class RemoteCrew:
    """Another host's workers, as its launcher reports them."""

    def __init__(self, hello: Hello, wire: Wire, timeout: float) -> None:
        self.hello = hello
        self.wire = wire
        self.lost: str | None = None
        self._timeout = timeout
        self._state = CrewState()
        self._halted = False

    def start(self, message: Start) -> None:
        self._state, self._halted = CrewState(), False
        self.wire.send(message)

    def poll(self) -> CrewState:
        output = []
        while isinstance(report := self.wire.receive(), Report):
            self._state, self._halted = report.state, report.final
            output += report.state.output
        if not self.lost and (trouble := self.wire.trouble(self._timeout)):
            self.lost = f"Lost {node_name(self.hello)}: {trouble}."
        return self._state.model_copy(update={"output": output, "failure": self._state.failure or self.lost})

    def halt(self, stacks: bool = False) -> CrewState:
        self.wire.send(Halt(stacks=stacks))
        state, deadline = self.poll(), time.monotonic() + 20
        while not (self._halted or self.lost):
            if time.monotonic() > deadline:
                self.lost = f"Lost {node_name(self.hello)}: it did not answer when told to stop."
            time.sleep(0.02)
            earlier, state = state.output, self.poll()
            state.output[:0] = earlier
        return state


class Leader:
    """Leaving the `with` block tells the other hosts how the run ended, so that all exit alike."""

    def __init__(self, cluster: Cluster, config: Config) -> None:
        self.hello = cluster.hello(config)
        self.crews: list[RemoteCrew] = []
        self.ended = failed("Node 0 stopped; its own output says why.")
        self._cluster, self._config = cluster, config
        self._wires: list[Wire] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, MptError):
            self.ended = Ended(status="failed", exit_status=error.exit_status, message=str(error))
        for wire in self._wires:
            wire.send(End(ended=self.ended))
        for wire in self._wires:
            wire.close()

    def gather(self, signals: Signals, screen: Screen) -> None:
        """Wait for every other host, or for a signal."""
        seconds = arrival_seconds(self._config)
        deadline, unknown = time.monotonic() + seconds, list[Wire]()
        with self._listen() as server:
            screen.say(f"Waiting for {self._missing()} at {self._cluster.endpoint()}.")
            server.settimeout(0.05)
            while self._missing() and not signals.stop:
                if time.monotonic() > deadline:
                    raise MptError(
                        f"{self._missing()} did not reach {self._cluster.endpoint()} within {seconds:g} s. "
                        "Start the same command there, with its own --node-rank, and check any firewall."
                    )
                with contextlib.suppress(TimeoutError, ConnectionError):
                    unknown.append(Wire(server.accept()[0]))
                self.crews = [crew for crew in self.crews if not crew.poll().failure]  # it may come again
                for wire in unknown[:]:
                    if isinstance(hello := wire.receive(), Hello):
                        unknown.remove(wire)
                        self._admit(hello, wire)
        for wire in unknown:
            wire.close(linger=0)
        self.crews.sort(key=lambda crew: crew.hello.node_rank)

    def start(self, profile: bool) -> Rendezvous:
        """Have the other hosts start their workers."""
        address = min((crew.wire.local_address for crew in self.crews), key=is_loopback)
        with socket.socket() as probe:
            probe.bind(("", 0))
            port = probe.getsockname()[1]
        timeout = self._config.distributed.timeout
        for crew in self.crews:
            neighbours = self.neighbours(crew.hello)
            crew.start(
                Start(port=port, address=address, neighbours=neighbours, profile=profile, timeout=timeout)
            )
        return Rendezvous(self._cluster.nnodes, 0, self._cluster.endpoint(port), address)

    def neighbours(self, hello: Hello) -> int:
        everyone = [self.hello, *(crew.hello for crew in self.crews)]
        return sum(other.workers for other in everyone if other.cores == hello.cores) - hello.workers

    def _listen(self) -> socket.socket:
        host, port = self._cluster.host, self._cluster.port
        try:
            if is_loopback(host):
                return socket.create_server(
                    (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
                )
            # A host's own name often resolves to loopback on that host, where the others could not reach it.
            if socket.has_dualstack_ipv6():
                return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
            return socket.create_server(("", port))
        except OSError as error:
            raise InputError(
                f"Cannot listen on port {port}: {error.strerror}. Choose another in --rdzv-endpoint."
            ) from None

    def _admit(self, hello: Hello, wire: Wire) -> None:
        self._wires.append(wire)
        name = node_name(hello)
        if hello.version != self.hello.version:
            raise InputError(f"{name} runs mpt {hello.version}, and node 0 runs {self.hello.version}.")
        if hello.nnodes != self.hello.nnodes:
            raise InputError(f"{name} was given --nnodes {hello.nnodes}, and node 0 {self.hello.nnodes}.")
        if any(crew.hello.node_rank == hello.node_rank for crew in self.crews):
            raise InputError(f"Two hosts were given --node-rank {hello.node_rank}.")
        self.crews.append(RemoteCrew(hello, wire, self._config.distributed.timeout))

    def _missing(self) -> str:
        here = {crew.hello.node_rank for crew in self.crews}
        return ", ".join(f"node {rank}" for rank in range(1, self._cluster.nnodes) if rank not in here)
