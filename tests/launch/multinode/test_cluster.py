import socket
from types import SimpleNamespace

import psutil
import pytest

from mpt.errors import InputError
from mpt.launch.multinode.cluster import parse_cluster
from mpt.launch.multinode.connection import Connection, Kill
from tests.support.cli import wait_until


@pytest.mark.parametrize(
    "options",
    [
        (0, None, None),
        (1, 1, None),
        (2, 2, "a:1"),
        (2, None, "a:1"),
        (2, 0, None),
        (2, 0, "a"),
        (2, 0, "a:70000"),
        (2, 0, "0.0.0.0:1"),
        (2, 0, "[::]:1"),
    ],
)
def test_bad_host_options_are_refused(options):
    with pytest.raises(InputError):
        parse_cluster(*options)


def test_an_ipv6_endpoint_keeps_its_brackets():
    cluster = parse_cluster(2, 1, "[::1]:29400")
    assert (cluster.host, cluster.endpoint) == ("::1", "[::1]:29400")


def test_beyond_loopback_node_0_makes_a_token_and_the_others_need_it(monkeypatch):
    monkeypatch.delenv("MPT_JOIN_TOKEN", raising=False)
    assert parse_cluster(2, 1, "localhost:1").token == ""
    assert len({parse_cluster(2, 0, "gpu1:1").token for _ in range(2)} - {""}) == 2
    with pytest.raises(InputError, match="Set MPT_JOIN_TOKEN"):
        parse_cluster(2, 1, "gpu1:1")
    monkeypatch.setenv("MPT_JOIN_TOKEN", "ours")
    assert [parse_cluster(2, rank, "gpu1:1").token for rank in (0, 1)] == ["ours", "ours"]


@pytest.mark.parametrize(
    ("host", "expected"), [("gpu1", ["127.0.1.1", "10.77.0.1"]), ("localhost", ["127.0.1.1"])]
)
def test_a_name_that_resolves_to_loopback_adds_one_network_only(monkeypatch, host, expected):
    cards = {"lo": "127.0.0.1", "wire": "10.77.0.1", "other": "10.78.0.1"}
    entries = {name: [SimpleNamespace(family=socket.AF_INET, address=at)] for name, at in cards.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: entries)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [(0, 0, 0, "", ("127.0.1.1", 1))])
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "wire")
    assert parse_cluster(2, 0, f"{host}:1").own_addresses() == expected


@pytest.mark.parametrize("token", ["ours", "another", ""])
def test_messages_pass_only_between_hosts_with_one_token(token):
    with socket.create_server(("127.0.0.1", 0)) as server:
        follower = Connection(socket.create_connection(server.getsockname()), token, leading=False)
        leader = Connection(server.accept()[0], "ours", leading=True)
    for side in (leader, follower):
        side.send(Kill(stacks=True))
    for side in (leader, follower):
        if token == "ours":
            assert side.receive(60) == Kill(stacks=True)
        else:
            wait_until(lambda side=side: side.refused)
            assert side.receive() is None
    for side in (leader, follower):
        side.close(linger=0)
