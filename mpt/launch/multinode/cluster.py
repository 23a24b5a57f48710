"""The options of a run on several hosts, and this host's rank among them."""

import contextlib
import ipaddress
import re
import socket
from dataclasses import dataclass
from pathlib import Path

from mpt.cache import digest
from mpt.config import Config
from mpt.devices.cores import usable_cores
from mpt.errors import InputError
from mpt.launch.multinode.connection import Hello
from mpt.launch.placement import choose_devices
from mpt.launch.run_folder.provenance import version


@dataclass(frozen=True)
class Cluster:
    nnodes: int
    node_rank: int
    host: str  # node 0's
    port: int

    def endpoint(self, port: int | None = None) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{host}:{port or self.port}"

    def hello(self, config: Config) -> Hello:
        machine = socket.gethostname()
        with contextlib.suppress(OSError):  # containers on one machine differ in name, but not in this
            machine = Path("/proc/sys/kernel/random/boot_id").read_text()
        return Hello(
            version=version("mpt-train"),
            nnodes=self.nnodes,
            node_rank=self.node_rank,
            host=socket.gethostname(),
            cores=digest([machine, usable_cores()]),
            workers=len(choose_devices(config)[0]),
        )


def parse_cluster(nnodes: int, node_rank: int | None, endpoint: str | None) -> Cluster | None:
    """Check the command line's options for several hosts. Returns None for one host."""
    if nnodes < 1 or not 0 <= (node_rank or 0) < nnodes:
        raise InputError(f"--node-rank counts from 0 and must be below --nnodes, which is {nnodes}.")
    if nnodes == 1:
        return None
    if node_rank is None or endpoint is None:
        raise InputError("With several hosts, give each one its --node-rank, and --rdzv-endpoint HOST:PORT.")
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):([0-9]{1,5})", endpoint.strip())
    if not match or not 0 < int(match[3]) < 2**16:
        raise InputError(f"--rdzv-endpoint must be node 0's HOST:PORT, such as gpu1:29400, not {endpoint!r}.")
    return Cluster(nnodes, node_rank, match[1] or match[2], int(match[3]))


def arrival_seconds(config: Config) -> float:
    """How long hosts wait for each other. People start them by hand, so never less than a minute."""
    return max(config.distributed.timeout, 60.0)


def node_name(hello: Hello) -> str:
    return f"node {hello.node_rank} ({hello.host})"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
