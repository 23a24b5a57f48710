"""What a run shows, and what it takes from its surroundings."""

import contextlib
import ipaddress
import os
import pty
import shutil
import subprocess
import time

import psutil
import pytest

from tests.support import faulty
from tests.support.cli import MPT, Command, read_report, run_mpt
from tests.support.project import STEPS

STALE = {
    "PET_NNODES": "4",
    "PET_NPROC_PER_NODE": "7",
    "PET_STANDALONE": "1",
    "RANK": "3",
    "WORLD_SIZE": "8",
    "MASTER_PORT": "1",
    "TORCHELASTIC_USE_AGENT_STORE": "True",
    "GLOO_SOCKET_IFNAME": "gone0",
}


def listening_addresses(command):
    sockets = [socket for process in command.processes() for socket in process.net_connections()]
    return [ipaddress.ip_address(s.laddr.ip) for s in sockets if s.status == psutil.CONN_LISTEN]


def test_two_piped_runs_at_once_show_plain_lines_and_listen_on_loopback_only(project):
    project.order(faulty.chatter, step=2, rank=1)
    project.order(faulty.write_unflushed, step=2, rank=1)
    held = project.order(faulty.wait, step=12, rank=1)
    (project.folder / "random.py").write_text("raise ImportError('not the standard one')")
    arguments = ("train", "train.yaml", "distributed.workers=2", "name=[/bold]/x")
    with Command(*arguments, cwd=project.folder, env=STALE) as first:
        first.wait_until(lambda: held.exists() and "not UTF-8" in first.output)
        first.wait_until(lambda: "loss" in first.output)
        addresses = listening_addresses(first)
        assert addresses and all(address.is_loopback for address in addresses)
        with Command(*arguments, cwd=project.folder, stdout=subprocess.PIPE) as second:
            second.process.stdout.close()  # as `| head` does
            second.wait()
        held.unlink()
        first.wait()
    assert "\x1b" not in first.output
    assert "[rank 1] plain [/bold] <script> text\n" in first.stdout
    assert "[rank 1] no newline\n" in first.stdout
    assert (project.folder / "notes.txt").read_text() == "never flushed"
    runs = sorted((project.folder / "runs").iterdir())
    assert [read_report(run)["steps"] for run in runs] == [STEPS, STEPS]
    assert "plain [/bold] <script> text\n" in (runs[0] / "logs/rank1.log").read_text()


def test_a_debugger_is_usable_under_the_dashboard_and_is_no_hang(project):
    project.order(faulty.debug, step=3)
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    shown = bytearray()

    def shows(text):
        with contextlib.suppress(OSError):
            shown.extend(os.read(ours, 2**16))
        return text in shown

    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    with project.start("distributed.timeout=2s", env={"TERM": "xterm", "CI": ""}, **streams) as command:
        command.wait_until(lambda: shows(b"(Pdb) "))
        time.sleep(3)
        assert shows(b"\x1b[") and shown.endswith(b"(Pdb) ")
        os.write(ours, b"p 'answer', secret + 1\n")
        command.wait_until(lambda: shows(b"('answer', 42)"))
        os.write(ours, b"continue\n")
        command.wait_until(lambda: shows(b"completed"))
        command.wait()
    os.close(ours)
    os.close(theirs)
    assert project.report()["steps"] == STEPS


def test_check_prints_the_plan_and_writes_no_run(project):
    before = set(project.folder.iterdir())
    result = run_mpt("check", "train.yaml", cwd=project.folder)
    assert "fp32" in result.stdout and "bf16" in result.stdout
    assert {path.name for path in set(project.folder.iterdir()) - before} <= {"__pycache__"}


@pytest.mark.long
def test_profile_writes_a_trace_for_each_worker(project):
    project.train("--profile", "distributed.workers=2")
    assert all("traceEvents" in (project.run / f"profile/rank{rank}.json").read_text() for rank in (0, 1))


def test_a_host_whose_name_does_not_resolve_trains(project):
    isolated = ("unshare", "--uts", "--net", "sh", "-c")
    prepare = "ip link set lo up && hostname nameless.invalid"
    if not shutil.which("unshare") or subprocess.run([*isolated, prepare], capture_output=True).returncode:
        pytest.skip("needs root, unshare and ip, to give the run a host name of its own")
    project.train("distributed.workers=2", program=(*isolated, f'{prepare} && exec "$@"', "sh", MPT))
    assert project.events("launched")[0]["host"] == "nameless.invalid"
    assert project.report()["steps"] == STEPS
