"""Node 0's side of a run on several hosts: it admits the others, and starts and polls their workers."""

import contextlib
import socket
import time
from typing import Self

from mpt.config import Config
from mpt.errors import InputError, MptError
from mpt.launch.multinode.cluster import Cluster, arrival_seconds, is_loopback, node_name
from mpt.launch.multinode.connection import Connection, End, Hello, Kill, Report, Start
from mpt.launch.output import OutputRelay
from mpt.launch.root_cause import failed
from mpt.launch.signals import Signals
from mpt.launch.workers.state import GroupState
from mpt.launch.workers.torchrun import Rendezvous
from mpt.runs.events import Ended
from mpt.worker.job import Job
from mpt.worker.retry import remaining_ids


class RemoteWorkerGroup:
    """Another host's workers, as its launcher reports them."""

    def __init__(self, hello: Hello, connection: Connection, timeout: float) -> None:
        self.hello = hello
        self.connection = connection
        self.lost: str | None = None
        self._timeout = timeout
        self._state = GroupState()
        self._killed = False

    def start(self, message: Start) -> None:
        self._state, self._killed = GroupState(), False
        self.connection.send(message)

    def poll(self) -> GroupState:
        output = []
        while isinstance(report := self.connection.receive(), Report):
            self._state, self._killed = report.state, report.final
            output += report.state.output
        if not self.lost and (reason := self.connection.why_lost(self._timeout)):
            self.lost = f"Lost {node_name(self.hello)}: {reason}."
        return self._state.model_copy(update={"output": output, "failure": self._state.failure or self.lost})

    def kill(self, stacks: bool = False) -> GroupState:
        self.connection.send(Kill(stacks=stacks))
        state, deadline = self.poll(), time.monotonic() + 20
        while not (self._killed or self.lost):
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
        self.groups: list[RemoteWorkerGroup] = []
        self.ended = failed("Node 0 stopped; its own output says why.")
        self._cluster, self._config = cluster, config
        self._connections: list[Connection] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, MptError):
            self.ended = Ended(status="failed", exit_status=error.exit_status, message=str(error))
        for connection in self._connections:
            connection.send(End(ended=self.ended))
        for connection in self._connections:
            connection.close()

    def gather(self, signals: Signals, relay: OutputRelay) -> None:
        """Wait for every other host, or for a signal."""
        seconds = arrival_seconds(self._config)
        deadline, unknown = time.monotonic() + seconds, list[Connection]()
        with self._listen() as server:
            relay.say(f"Waiting for {self._missing()} at {self._cluster.endpoint()}.")
            server.settimeout(0.05)
            while self._missing() and not signals.stop:
                if time.monotonic() > deadline:
                    raise MptError(
                        f"{self._missing()} did not reach {self._cluster.endpoint()} within {seconds:g} s. "
                        "Start the same command there, with its own --node-rank, and check any firewall."
                    )
                with contextlib.suppress(TimeoutError, ConnectionError):
                    unknown.append(Connection(server.accept()[0]))
                self.groups = [
                    group for group in self.groups if not group.poll().failure
                ]  # it may come again
                for connection in unknown[:]:
                    if isinstance(hello := connection.receive(), Hello):
                        unknown.remove(connection)
                        self._admit(hello, connection)
        for connection in unknown:
            connection.close(linger=0)
        self.groups.sort(key=lambda group: group.hello.node_rank)

    def start(self, job: Job) -> Rendezvous | None:
        """Have the other hosts start their workers. Returns None if all of those are left out."""
        self._release_idle_hosts(job)
        if not self.groups:
            return None
        address = min((group.connection.local_address for group in self.groups), key=is_loopback)
        with socket.socket() as probe:
            probe.bind(("", 0))
            port = probe.getsockname()[1]
        timeout, nnodes = self._config.distributed.timeout, 1 + len(self.groups)
        for node_rank, group in enumerate(self.groups, 1):
            neighbours = self.neighbours(group.hello)
            group.start(
                Start(
                    nnodes=nnodes,
                    node_rank=node_rank,
                    port=port,
                    address=address,
                    neighbours=neighbours,
                    profile=job.profile,
                    retries=job.retries,
                    timeout=timeout,
                )
            )
        return Rendezvous(nnodes, 0, self._cluster.endpoint(port), address)

    def neighbours(self, hello: Hello) -> int:
        everyone = [self.hello, *(group.hello for group in self.groups)]
        return sum(other.workers for other in everyone if other.cores == hello.cores) - hello.workers

    def _release_idle_hosts(self, job: Job) -> None:
        for group in self.groups[:]:
            if not remaining_ids(group.hello.workers, job.retries, group.hello.node_rank):
                message = f"The run goes on without this host. {job.retries[-1].message}"
                group.connection.send(End(ended=Ended(status="completed", exit_status=0, message=message)))
                self.groups.remove(group)

    def _listen(self) -> socket.socket:
        host, port = self._cluster.host, self._cluster.port
        try:
            if is_loopback(host):
                family = socket.AF_INET6 if ":" in host else socket.AF_INET
                return socket.create_server((host, port), family=family)
            # A host's own name often resolves to loopback on that host, where the others could not reach it.
            if socket.has_dualstack_ipv6():
                return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
            return socket.create_server(("", port))
        except OSError as error:
            raise InputError(
                f"Cannot listen on port {port}: {error.strerror}. Choose another in --rdzv-endpoint."
            ) from None

    def _admit(self, hello: Hello, connection: Connection) -> None:
        self._connections.append(connection)
        name = node_name(hello)
        if hello.version != self.hello.version:
            raise InputError(f"{name} runs mpt {hello.version}, and node 0 runs {self.hello.version}.")
        if hello.nnodes != self.hello.nnodes:
            raise InputError(f"{name} was given --nnodes {hello.nnodes}, and node 0 {self.hello.nnodes}.")
        if any(group.hello.node_rank == hello.node_rank for group in self.groups):
            raise InputError(f"Two hosts were given --node-rank {hello.node_rank}.")
        self.groups.append(RemoteWorkerGroup(hello, connection, self._config.distributed.timeout))

    def _missing(self) -> str:
        here = {group.hello.node_rank for group in self.groups}
        return ", ".join(f"node {rank}" for rank in range(1, self._cluster.nnodes) if rank not in here)
