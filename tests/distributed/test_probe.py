"""The probe's own processes, over gloo, which stands in for NCCL."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from mpt.distributed.probe import Failure, Probe, run_probe

# What a broken transport does to a sum, put into the child by a sitecustomize.py.
FAULTS = {
    "wrong": "lambda tensor, group: tensor.zero_()",
    "hangs": "lambda tensor, group: __import__('ctypes').PyDLL(None).sleep(60)",  # holding the GIL
}


def probe(folder, size, fault=None, **options):
    variables = {"GLOO_SOCKET_IFNAME": "lo"}
    if fault:
        (folder / "sitecustomize.py").write_text(
            f"import torch\ntorch.distributed.all_reduce = {FAULTS[fault]}"
        )
        variables["PYTHONPATH"] = str(folder)
    parts = [
        Probe("gloo", "cpu", rank, size, "test", str(folder / "store"), **options) for rank in range(size)
    ]
    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(lambda part: run_probe(part, variables), parts))


def test_two_ranks_meet_and_agree(tmp_path):
    assert probe(tmp_path, 2) == [None, None]


@pytest.mark.long
def test_wrong_numbers_are_a_failure(tmp_path):
    assert probe(tmp_path, 1, "wrong") == [Failure("the numbers that it delivered were wrong")]


def test_a_hang_ends_at_the_limit(tmp_path):
    assert probe(tmp_path, 1, "hangs", limit_seconds=0.5) == [
        Failure("it gave no answer in 0.5 s", hung=True)
    ]


@pytest.mark.long
def test_ranks_of_several_hosts_meet_in_torchruns_store():
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    variables = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    with ThreadPoolExecutor(2) as threads:
        failures = threads.map(
            lambda rank: run_probe(Probe("gloo", "cpu", rank, 2, "test"), variables), (0, 1)
        )
        assert list(failures) == [None, None]
