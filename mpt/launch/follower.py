"""The launcher of any host but the first. It runs its workers as node 0 says, and keeps no run folder."""

import contextlib
import itertools
import socket
import time
from collections.abc import Sequence

from mpt.config import Config
from mpt.errors import MptError
from mpt.launch.cluster import Cluster, arrival_seconds, is_loopback, node_name
from mpt.launch.crew import LocalCrew
from mpt.launch.placement import choose_devices, place_workers
from mpt.launch.reaper import guarded_scratch
from mpt.launch.screen import Screen, View
from mpt.launch.signals import Signals
from mpt.launch.supervisor import POLL_SECONDS
from mpt.launch.torchrun import Rendezvous
from mpt.launch.verdict import failed, interrupted
from mpt.launch.wire import End, Halt, Report, Start, Wire
from mpt.runs.events import Ended
from mpt.worker.job import Job


def follow(config: Config, cluster: Cluster, worker: Sequence[str], view: View) -> Ended:
    began_at, screen, hello = time.time(), Screen(view), cluster.hello(config)
    for warning in choose_devices(config)[1]:
        screen.say(f"warning: {warning}")
    with Signals() as signals, guarded_scratch() as root:
        screen.say(f"Joining node 0 at {cluster.endpoint()}, which shows the progress and keeps the run.")
        wire = _connect(cluster, arrival_seconds(config), signals)
        if wire is None:
            return interrupted(signals.stop, "before training began")
        with contextlib.closing(wire):
            wire.send(hello)
            timeout, attempts = config.distributed.timeout, itertools.count()
            crew: LocalCrew | None = None
            while True:
                match wire.receive(POLL_SECONDS):
                    case End(ended=ended):
                        return ended
                    case Start() as start:
                        timeout = start.timeout
                        job = Job(
                            config=config,
                            workers=place_workers(config, start.neighbours),
                            run_dir=root,
                            scratch=root / f"start-{next(attempts)}",
                            profile=start.profile,
                            launched_at=time.time(),
                            began_at=began_at,
                        )
                        crew = LocalCrew(
                            job, worker, signals, _rendezvous(cluster, start, wire), node_name(hello)
                        )
                    case Halt(stacks=stacks) if crew:
                        state, crew = crew.halt(stacks), None
                        wire.send(Report(state=state, final=True))
                        screen.show([state])
                        screen.flush()
                if trouble := wire.trouble(timeout):
                    return failed(f"Lost node 0 at {cluster.endpoint()}: {trouble}.")
                if signals.urgent:
                    return interrupted(signals.stop, "at once, without a last checkpoint")
                if crew:
                    state = crew.poll()
                    wire.send(Report(state=state))
                    screen.show([state])
                elif signals.stop and not any(root.iterdir()):
                    return interrupted(signals.stop, "before training began")


def _rendezvous(cluster: Cluster, start: Start, wire: Wire) -> Rendezvous:
    # A host that reached node 0 over loopback is on its machine, and third hosts must reach both.
    address = start.address if is_loopback(wire.local_address) else wire.local_address
    return Rendezvous(cluster.nnodes, cluster.node_rank, cluster.endpoint(start.port), address)


def _connect(cluster: Cluster, seconds: float, signals: Signals) -> Wire | None:
    deadline = time.monotonic() + seconds
    while not signals.stop:
        try:
            return Wire(socket.create_connection((cluster.host, cluster.port), timeout=2))
        except OSError as error:
            if time.monotonic() > deadline:
                raise MptError(
                    f"Could not reach node 0 at {cluster.endpoint()} within {seconds:g} s: {error}. "
                    "Check that it was started with --node-rank 0, and any firewall."
                ) from None
            time.sleep(0.1)
    return None
