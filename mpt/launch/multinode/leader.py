"""Node 0's side of a run on several hosts: it admits the others, and starts and polls their workers."""

import contextlib
import errno
import select
import socket
import time
from typing import Self

from mpt.config import Config
from mpt.config.secrets import without_secrets
from mpt.errors import InputError, MptError
from mpt.launch.multinode.cluster import Cluster, arrival_seconds, endpoint_of, is_loopback, node_name
from mpt.launch.multinode.connection import TOKEN_VARIABLE, Connection, End, Hello, Kill, Report, Start
from mpt.launch.output import OutputRelay
from mpt.launch.root_cause import failed
from mpt.launch.signals import Signals
from mpt.launch.workers.state import GroupState
from mpt.launch.workers.torchrun import Rendezvous
from mpt.runs.events import Ended
from mpt.worker.job import Job
from mpt.worker.retry import remaining_ids

_MOST_UNKNOWN = 64  # connections that have yet to prove that they know the token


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

    def __init__(self, cluster: Cluster, config: Config, resumed: Config | None = None) -> None:
        self.hello = cluster.hello(config)
        self.groups: list[RemoteWorkerGroup] = []
        self.ended = failed("Node 0 stopped; its own output says why.")
        self._cluster, self._config, self._resumed = cluster, config, without_secrets(resumed)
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
        with contextlib.ExitStack() as stack:
            servers = [stack.enter_context(server) for server in self._listen()]
            places = " and ".join(endpoint_of(*server.getsockname()[:2]) for server in servers)
            relay.say(f"Waiting for {self._missing()} at {places}.")
            if self._cluster.token_is_new:
                relay.say(f"On each other host, first run: export {TOKEN_VARIABLE}={self._cluster.token}")
            while self._missing() and not signals.stop:
                if time.monotonic() > deadline:
                    raise MptError(
                        f"{self._missing()} did not reach {places} within {seconds:g} s. Start the same "
                        f"command there, with its own --node-rank and this host's {TOKEN_VARIABLE}, and "
                        "check any firewall."
                    )
                for server in select.select(servers, [], [], 0.05)[0]:
                    with contextlib.suppress(OSError):
                        unknown.append(Connection(server.accept()[0], self._cluster.token, leading=True))
                self.groups = [each for each in self.groups if not each.poll().failure]  # it may come again
                self._screen(unknown, relay)
        for connection in unknown:
            connection.close(linger=0)
        self.groups.sort(key=lambda group: group.hello.node_rank)

    def start(self, job: Job) -> Rendezvous | None:
        """Have the other hosts start their workers. Returns None if all of those are left out."""
        self._release_idle_hosts(job)
        if not self.groups:
            return None
        address = min((group.connection.local_address for group in self.groups), key=is_loopback)
        store = _server(address, 0)
        port = store.getsockname()[1]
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
                    resumed=self._resumed,
                )
            )
        return Rendezvous(nnodes, 0, endpoint_of(address, port), address, store)

    def neighbours(self, hello: Hello) -> int:
        everyone = [self.hello, *(group.hello for group in self.groups)]
        return sum(other.workers for other in everyone if other.cores == hello.cores) - hello.workers

    def _release_idle_hosts(self, job: Job) -> None:
        for group in self.groups[:]:
            if not remaining_ids(group.hello.workers, job.retries, group.hello.node_rank):
                message = f"The run goes on without this host. {job.retries[-1].message}"
                group.connection.send(End(ended=Ended(status="completed", exit_status=0, message=message)))
                self.groups.remove(group)

    def _listen(self) -> list[socket.socket]:
        servers, failure = [], None
        try:
            for address in self._cluster.own_addresses():
                try:
                    servers.append(_server(address, self._cluster.port))
                except OSError as error:
                    if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                        raise
        except OSError as error:
            failure = error.strerror
        if failure or not servers:
            for server in servers:
                server.close()
            raise InputError(
                f"Cannot listen on {self._cluster.endpoint}: {failure or 'that is not this host'}. "
                "In --rdzv-endpoint, give node 0's own address and a free port."
            )
        return servers

    def _screen(self, unknown: list[Connection], relay: OutputRelay) -> None:
        """Admit the hosts that have said who they are, and drop strangers, who must not end the wait."""
        for connection in unknown[:]:
            if isinstance(hello := connection.receive(), Hello):
                unknown.remove(connection)
                self._admit(hello, connection)
            elif connection.why_lost(arrival_seconds(self._config)) or len(unknown) > _MOST_UNKNOWN:
                if connection.refused:
                    relay.say(f"warning: a host with another {TOKEN_VARIABLE} was turned away.")
                unknown.remove(connection)
                connection.close(linger=0)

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


def _server(address: str, port: int) -> socket.socket:
    family, *_, place = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
    return socket.create_server(place, family=family)
