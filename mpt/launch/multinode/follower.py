"""The launcher of any host but the first. It runs its workers as node 0 says, and keeps no run folder."""

import contextlib
import itertools
import socket
import time
from collections.abc import Sequence

from mpt.config import Config
from mpt.errors import InputError, MptError
from mpt.launch.cleanup import guarded_scratch
from mpt.launch.multinode.cluster import Cluster, arrival_seconds, endpoint_of, is_loopback, node_name
from mpt.launch.multinode.connection import TOKEN_VARIABLE, Connection, End, Kill, Report, Start
from mpt.launch.output import OutputRelay, View
from mpt.launch.placement import choose_devices, place_workers
from mpt.launch.root_cause import failed, interrupted
from mpt.launch.signals import Signals
from mpt.launch.supervisor import POLL_SECONDS
from mpt.launch.workers.group import LocalWorkerGroup
from mpt.launch.workers.torchrun import Rendezvous
from mpt.runs.events import Ended
from mpt.runs.migration import with_defaults_of
from mpt.worker.job import Job
from mpt.worker.retry import after_retries


def follow(config: Config, cluster: Cluster, worker: Sequence[str], view: View) -> Ended:
    began_at, relay, hello = time.time(), OutputRelay(view), cluster.hello(config)
    for warning in choose_devices(config)[1]:
        relay.say(f"warning: {warning}")
    with Signals() as signals, guarded_scratch() as root:
        relay.say(f"Joining node 0 at {cluster.endpoint}, which shows the progress and keeps the run.")
        connection = _connect(cluster, arrival_seconds(config), signals)
        if connection is None:
            return interrupted(signals.stop, "before training began")
        with contextlib.closing(connection):
            connection.send(hello)
            timeout, attempts = config.distributed.timeout, itertools.count()
            group: LocalWorkerGroup | None = None
            while True:
                match connection.receive(POLL_SECONDS):
                    case End(ended=ended):
                        return ended
                    case Start() as start:
                        timeout = start.timeout
                        if start.resumed:
                            config = with_defaults_of(start.resumed, config)
                        job = Job(
                            config=config,
                            workers=after_retries(
                                place_workers(config, start.neighbours), start.retries, cluster.node_rank
                            ),
                            retries=start.retries,
                            run_dir=root,
                            scratch=root / f"start-{next(attempts)}",
                            profile=start.profile,
                            launched_at=time.time(),
                            began_at=began_at,
                        )
                        group = LocalWorkerGroup(
                            job, worker, signals, _rendezvous(start, connection), node_name(hello)
                        )
                    case Kill(stacks=stacks) if group:
                        state, group = group.kill(stacks), None
                        connection.send(Report(state=state, final=True))
                        relay.show([state])
                        relay.flush()
                if connection.refused:
                    raise InputError(
                        f"Node 0 at {cluster.endpoint} has another {TOKEN_VARIABLE}. Set the value that it "
                        "printed or was given, and run this again."
                    )
                if reason := connection.why_lost(timeout):
                    return failed(f"Lost node 0 at {cluster.endpoint}: {reason}.")
                if signals.urgent:
                    return interrupted(signals.stop, "at once, without a last checkpoint")
                if group:
                    state = group.poll()
                    connection.send(Report(state=state))
                    relay.show([state])
                elif signals.stop and not any(root.iterdir()):
                    return interrupted(signals.stop, "before training began")


def _rendezvous(start: Start, connection: Connection) -> Rendezvous:
    # A host that reached node 0 over loopback is on its machine, and third hosts must reach both.
    address = start.address if is_loopback(connection.local_address) else connection.local_address
    return Rendezvous(start.nnodes, start.node_rank, endpoint_of(start.address, start.port), address)


def _connect(cluster: Cluster, seconds: float, signals: Signals) -> Connection | None:
    deadline = time.monotonic() + seconds
    while not signals.stop:
        try:
            reached = socket.create_connection((cluster.host, cluster.port), timeout=2)
            return Connection(reached, cluster.token, leading=False)
        except OSError as error:
            if time.monotonic() > deadline:
                raise MptError(
                    f"Could not reach node 0 at {cluster.endpoint} within {seconds:g} s: {error}. "
                    "Check that it was started with --node-rank 0, and any firewall."
                ) from None
            time.sleep(0.1)
    return None
