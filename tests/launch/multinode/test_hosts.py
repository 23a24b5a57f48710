"""Several hosts, each with a folder of its own: on loopback, and as network namespaces."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import uuid
from pathlib import Path

import pytest

from tests.support import faulty
from tests.support.cli import MPT, Command
from tests.support.project import STEPS, Project, assert_plain_loops_weights
from tests.support.sharded import needs_fsdp


@pytest.fixture
def remote(tmp_path):
    return Project(tmp_path / "elsewhere")


@pytest.fixture
def endpoint():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def node(rank, endpoint, nnodes=2):
    return "--nnodes", nnodes, "--node-rank", rank, "--rdzv-endpoint", endpoint


def listening(command):
    """The addresses on which a command's processes accept connections, in whichever network namespace."""
    found = set()
    for process in command.processes():
        own = {os.readlink(file) for file in Path(f"/proc/{process.pid}/fd").iterdir() if file.exists()}
        for table, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
            path = Path(f"/proc/{process.pid}/net/{table}")
            for row in map(str.split, path.read_text().splitlines()[1:] if path.exists() else []):
                if row[3] == "0A" and f"socket:[{row[9]}]" in own:
                    words = re.findall(".{8}", row[1].partition(":")[0])
                    found.add(socket.inet_ntop(family, b"".join(bytes.fromhex(w)[::-1] for w in words)))
    return found


def test_hosts_on_loopback_listen_there_alone_and_resume_with_the_runs_own_defaults(
    project, remote, endpoint
):
    for host in (project, remote):
        file = host.folder / "train.yaml"
        file.write_text(file.read_text().replace(", batch_size: 12", ""))
    project.train("train.epochs=1", "train.batch_size=12")  # as if 12 had been the default then
    held = project.order(faulty.wait, step=10)
    with (
        remote.start(*node(1, endpoint)) as second,
        project.start("--auto-resume", *node(0, endpoint)) as first,
    ):
        first.wait_until(held.exists)
        assert listening(first) == listening(second) == {"127.0.0.1"}
        held.unlink()
        first.wait()
        second.wait()
    assert_plain_loops_weights(project.weights())


def test_unequal_hosts_survive_a_remote_crash_and_match_one_process(project, remote, endpoint):
    remote.order(faulty.chatter, step=3, rank=1)
    remote.order(faulty.crash, step=13, rank=2)
    settings = ("distributed.max_restarts=1", "checkpoint.every=4", "--auto-resume")
    with (
        remote.start(*settings, "distributed.workers=2", *node(1, endpoint)) as second,
        project.start(*settings, *node(0, endpoint)) as first,
    ):
        first.wait()
        second.wait()
    assert "rank 2 on node 1" in first.output
    assert "my own [/bold] mistake" in first.output
    assert "plain [/bold]" in (project.run / "logs/rank1.log").read_text()
    assert [worker["samples"] for worker in project.report()["workers"]] == [96, 96, 96]
    assert_plain_loops_weights(project.weights())
    assert not remote.run.exists()

    with remote.start(*settings, *node(1, endpoint)) as second:
        project.train(*settings, *node(0, endpoint))
        assert "already complete" in second.wait().output


@pytest.mark.parametrize(
    "sharding", ["optimizer", pytest.param("full", marks=[needs_fsdp, pytest.mark.long])]
)
def test_a_run_that_is_sharded_over_two_hosts_matches_one_process(project, remote, endpoint, sharding):
    with remote.start(f"distributed.sharding={sharding}", *node(1, endpoint)) as second:
        project.train(f"distributed.sharding={sharding}", *node(0, endpoint))
        second.wait()
    assert project.report()["sharding"] == sharding
    assert all(worker["state_share"] < 1 for worker in project.report()["workers"])
    assert_plain_loops_weights(project.weights())


@pytest.mark.parametrize("nnodes", [2, pytest.param(3, marks=pytest.mark.long)])
def test_the_run_goes_on_without_a_host_whose_workers_are_left_out(project, remote, endpoint, nnodes):
    remote.order(faulty.leave_out_node_1, step=1, rank=1)
    with contextlib.ExitStack() as stack:
        hosts = [remote, Project(remote.folder.with_name("third"))][: nnodes - 1]
        others = [stack.enter_context(h.start(*node(n, endpoint, nnodes))) for n, h in enumerate(hosts, 1)]
        project.train(*node(0, endpoint, nnodes))
        outputs = [other.wait().output for other in others]
    assert "goes on without this host. Its card is too small." in outputs[0]
    assert len(project.report()["workers"]) == nnodes - 1
    assert_plain_loops_weights(project.weights())


def test_hosts_that_disagree_on_their_number_are_refused(project, remote, endpoint):
    with remote.start(*node(1, endpoint, nnodes=3)) as second:
        assert "--nnodes 3" in project.train(*node(0, endpoint), status=2).stderr
        assert "--nnodes 3" in second.wait(2).stderr
    assert not project.run.exists()


@pytest.mark.parametrize(
    ("override", "complaint"),
    [
        ("optimizer.lr=0.2", "optimizer.lr"),
        pytest.param("data.train.args.count=84", "84", marks=pytest.mark.long),
    ],
)
def test_hosts_whose_config_or_data_differ_are_refused(project, remote, endpoint, override, complaint):
    with remote.start(override, *node(1, endpoint)) as second:
        assert complaint in project.train(*node(0, endpoint), status=2).stderr
        assert complaint in second.wait(2).stderr
    assert not project.run.exists()


@pytest.mark.long
@pytest.mark.parametrize(
    ("deed", "words"),
    [(faulty.hold_the_gil, ["hung", "in hold_the_gil"]), (faulty.die, ["SIGKILL"])],
)
def test_node_0_names_a_remote_worker_that_hangs_or_dies(project, remote, endpoint, deed, words):
    remote.order(deed, step=5, rank=1)
    with remote.start("distributed.timeout=3s", *node(1, endpoint)) as second:
        output = project.train("distributed.timeout=3s", *node(0, endpoint), status=1).output
        second.wait(1)
    assert all(word in output for word in ["rank 1 on node 1", *words])


@pytest.mark.long
@pytest.mark.parametrize(
    ("number", "status", "words"),
    [(signal.SIGTERM, 143, "after a checkpoint"), (signal.SIGKILL, 1, "Lost node 1")],
)
def test_a_signal_to_another_hosts_launcher_ends_the_run(project, remote, endpoint, number, status, words):
    held = project.order(faulty.wait, step=5)
    with remote.start(*node(1, endpoint)) as second, project.start(*node(0, endpoint)) as first:
        first.wait_until(lambda: held.exists() and "step" in first.output)
        second.process.send_signal(number)
        if number == signal.SIGTERM:
            first.wait_until(lambda: "Stopping after" in first.output)
            held.unlink()
        first.wait(status)
        second.wait(143 if number == signal.SIGTERM else -signal.SIGKILL)
    assert words in project.events("ended")[0]["message"]


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@pytest.fixture
def namespaces():
    """Two new network namespaces, joined to each other and to nothing else."""
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("needs root and iproute2, to make network namespaces")
    names = [f"mpt-test-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                ip("netns", "add", name)
                stack.callback(ip, "netns", "delete", name)
            ip(
                "-n",
                names[0],
                "link",
                "add",
                "wire",
                "type",
                "veth",
                "peer",
                "name",
                "wire",
                "netns",
                names[1],
            )
        except subprocess.CalledProcessError as error:
            pytest.skip(f"needs the right to make network namespaces: {error.stderr.decode().strip()}")
        for number, name in enumerate(names, 1):
            ip("-n", name, "address", "add", f"10.77.0.{number}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names


def test_a_cut_link_ends_the_run_and_it_resumes_from_node_0s_folder_alone(project, remote, namespaces):
    here, there = ({"program": ("ip", "netns", "exec", name, MPT)} for name in namespaces)
    settings, endpoint = ("distributed.timeout=5s", "checkpoint.every=4"), "10.77.0.1:29400"
    held = project.order(faulty.wait, step=10)
    with project.start(*settings, *node(0, endpoint), **here) as first:
        token = first.wait_until(lambda: re.search(r"MPT_JOIN_TOKEN=(\w+)\n", first.output))[1]
        stranger = remote.train(*node(1, endpoint), env={"MPT_JOIN_TOKEN": "a guess"}, status=2, **there)
        assert "another MPT_JOIN_TOKEN" in stranger.stderr
        here["env"] = there["env"] = {"MPT_JOIN_TOKEN": token}
        with remote.start(*settings, *node(1, endpoint), **there) as second:
            first.wait_until(held.exists)
            assert (listening(first), listening(second)) == ({"10.77.0.1"}, {"10.77.0.2"})
            ip("-n", namespaces[1], "link", "set", "wire", "down")
            held.unlink()
            first.wait(1, timeout=60)
            second.wait(1, timeout=60)
    assert not any(token.encode() in (content or b"") for content in project.contents().values())
    assert "Lost node 1" in first.output
    assert "link is cut" in project.events("ended")[0]["message"]
    assert "Lost node 0" in second.output

    ip("-n", namespaces[1], "link", "set", "wire", "up")
    with (
        Command("train", "--resume", project.run, *node(0, endpoint), **here) as first,
        remote.start(*settings, *node(1, endpoint), **there) as second,
    ):
        first.wait()
        second.wait()
    assert project.events("started")[-1]["step"] == 8
    assert project.report()["steps"] == STEPS
    assert_plain_loops_weights(project.weights())
