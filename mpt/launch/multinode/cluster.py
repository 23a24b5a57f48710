"""The options of a run on several hosts, and this host's rank among them."""

import contextlib
import ipaddress
import os
import re
import secrets
import socket
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from mpt.cache import digest
from mpt.config import Config
from mpt.devices.cores import usable_cores
from mpt.errors import InputError
from mpt.launch.multinode.connection import TOKEN_VARIABLE, Hello
from mpt.launch.placement import choose_devices
from mpt.launch.run_folder.provenance import version


@dataclass(frozen=True)
class Cluster:
    nnodes: int
    node_rank: int
    host: str  # node 0's
    port: int
    token: str = field(default="", repr=False)
    token_is_new: bool = False  # node 0 made it, so the user has yet to learn it

    @property
    def endpoint(self) -> str:
        return endpoint_of(self.host, self.port)

    def own_addresses(self) -> list[str]:
        """Return the addresses at which node 0 listens: those of the endpoint, and never a wildcard."""
        found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        addresses = list(dict.fromkeys(str(entry[4][0]) for entry in found))
        # A host's own name often resolves to loopback on that host, where the others could not reach it.
        if not is_loopback(self.host) and all(map(is_loopback, addresses)):
            addresses += _network_addresses()
        return addresses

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
    host, token = match[1] or match[2], os.environ.get(TOKEN_VARIABLE, "").strip()
    if re.fullmatch(r"[0.:]+", host):
        raise InputError(f"--rdzv-endpoint must be an address at which the others reach node 0, not {host}.")
    if token or is_loopback(host):
        return Cluster(nnodes, node_rank, host, int(match[3]), token)
    if node_rank:
        raise InputError(
            f"Set {TOKEN_VARIABLE} to join node 0 at {endpoint}. Node 0 prints the value as it starts, "
            "unless you have set it there too."
        )
    return Cluster(nnodes, node_rank, host, int(match[3]), secrets.token_hex(16), token_is_new=True)


def endpoint_of(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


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


def _network_addresses() -> list[str]:
    """Return the IPv4 address of the interface that gloo was given, of the default route, or the only one."""
    addresses = {
        name: entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in reversed(entries)
        if entry.family == socket.AF_INET and not is_loopback(entry.address)
    }
    preferred = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")
    with contextlib.suppress(OSError):
        preferred += re.findall(r"^(\S+)\t0{8}\t", Path("/proc/net/route").read_text(), re.MULTILINE)
    chosen = [addresses[name] for name in preferred if name in addresses]
    if not chosen and len(addresses) > 1:
        raise InputError(
            "This host's name resolves to loopback here, and it has several networks. In --rdzv-endpoint, "
            f"give the address that the other hosts reach: one of {', '.join(addresses.values())}."
        )
    return chosen[:1] or list(addresses.values())
