"""The command line and the environment that start one host's workers."""

import contextlib
import ipaddress
import os
import re
import shlex
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import psutil

from mpt.devices.kinds import is_host, kind_of
from mpt.worker.heartbeat import SCRATCH_VARIABLE
from mpt.worker.job import Job, WorkerSpec

LOG_FILE = "torchrun.log"
EXIT_CODES_FILE = "exit-codes.json"

# Left by an outer torchrun or a scheduler, any of these would steer ours.
_STALE = re.compile(
    r"PET_.*|TORCHELASTIC_.*|TORCH_ELASTIC_.*|MASTER_(ADDR|PORT)|(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)"
    r"|ROLE_NAME|PYTHON_EXEC|TORCH_DISABLE_SHARE_RDZV_TCP_STORE"
)

_HUGE_PAGES = "glibc.malloc.hugetlb=1"  # transparent ones, where the kernel offers them
# glibc hands large blocks back to the kernel as they are freed, so each step would fault them in again.
# Its caches of small blocks pin the slivers beside aligned ones, so tensors cannot reuse each other's room.
ALLOCATOR = {
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "MALLOC_MMAP_THRESHOLD_": str(2**30),
    "MALLOC_TOP_PAD_": str(2**26),
    "GLIBC_TUNABLES": f"{_HUGE_PAGES}:glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
}
# Under a cap, a freed tensor must stop counting at once.
CAPPED_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**17), "GLIBC_TUNABLES": _HUGE_PAGES}
# oneDNN compiles and keeps a bf16 kernel of up to a megabyte for each shape, and every pass has new ones.
# Its default is 1,024. The cache must hold one pass's kernels, of which ResNet-50 has 169.
SMALL_KERNEL_CACHE = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "256", "LRU_CACHE_CAPACITY": "256"}
# OpenMP's threads spin for milliseconds between operations, and on busy cores hold up the one that has work.
SHORT_SPIN = {"GOMP_SPINCOUNT": "2000"}

# Schedulers signal every process of a job, and torchrun would answer by killing workers in mid-checkpoint.
IGNORING_SIGNALS = ["/bin/sh", "-c", "trap '' INT TERM HUP USR1; exec \"$@\"", "sh"]

# This runs before Python does, so a worker that dies while importing torch is still known and heard.
_ENTER = """\
echo "$$ $RANK $WORLD_SIZE" > "$MPT_SCRATCH/identity-$LOCAL_RANK"
case $LOCAL_RANK in
{exports}
esac
exec {command} > "$MPT_SCRATCH/output-$LOCAL_RANK" 2>&1
"""


@dataclass(frozen=True)
class Rendezvous:
    """Where several hosts' torchruns meet."""

    nnodes: int
    node_rank: int
    endpoint: str
    address: str  # this host's own, on the network that reaches the others
    store: socket.socket | None = None  # on node 0: listening at `endpoint`, for torchrun to take over


def start_torchrun(job: Job, worker: Sequence[str], rendezvous: Rendezvous | None) -> subprocess.Popen[bytes]:
    """Start torchrun on `worker`, a module and its arguments. The launcher handles signals and restarts."""
    script = job.scratch / "enter.sh"
    # -P keeps a file such as the user's own random.py out of the imports.
    script.write_text(entry_script(os.environ, job, [sys.executable, "-u", "-P", "-m", *worker]))
    if rendezvous is None:
        options = ["--nnodes=1", "--rdzv-backend=one-host", "--local-addr=127.0.0.1"]
    else:
        options = [
            f"--nnodes={rendezvous.nnodes}",
            f"--node-rank={rendezvous.node_rank}",
            "--rdzv-backend=static",
            f"--rdzv-endpoint={rendezvous.endpoint}",
        ]
    store = rendezvous and rendezvous.store
    command = [
        *(sys.executable, "-P", "-m", "mpt.launch.workers.agent", str(job.scratch / EXIT_CODES_FILE)),
        str(store.fileno()) if store else "",
        *options,
        f"--nproc-per-node={len(job.workers)}",
        "--max-restarts=0",
        f"--log-dir={job.scratch / 'torchrun'}",
        *("--no-python", "/bin/sh", str(script)),
    ]
    with (job.scratch / LOG_FILE).open("wb") as log, store or contextlib.nullcontext():
        return subprocess.Popen(
            [*IGNORING_SIGNALS, *command],
            env=worker_environment(os.environ, job, rendezvous),
            stdout=log,
            stderr=subprocess.STDOUT,
            pass_fds=[store.fileno()] if store else [],
            start_new_session=True,
        )


def entry_script(inherited: Mapping[str, str], job: Job, command: Sequence[str]) -> str:
    """The shell script that runs `command` in each worker, with the allocator settings of its kind."""
    exports = []
    for rank, spec in enumerate(job.workers):
        wanted = allocator_for(spec, job) | kind_of(spec.device).environment(inherited)
        wanted |= SHORT_SPIN if is_host(spec.device) and "OMP_WAIT_POLICY" not in inherited else {}
        settings = [f"{name}={value}" for name, value in wanted.items() if name not in inherited]
        if settings:
            exports.append(f"{rank}) export {shlex.join(settings)} ;;")
    return _ENTER.format(exports="\n".join(exports), command=shlex.join(command))


def allocator_for(spec: WorkerSpec, job: Job) -> dict[str, str]:
    """A GPU worker's steps allocate little on the host, and it should give back what loading took."""
    if not is_host(spec.device):
        return {}
    allocator = CAPPED_ALLOCATOR if spec.memory_bytes else ALLOCATOR
    return allocator | SMALL_KERNEL_CACHE if job.config.model.hf else allocator


def worker_environment(
    inherited: Mapping[str, str], job: Job, rendezvous: Rendezvous | None
) -> dict[str, str]:
    environment = {name: value for name, value in inherited.items() if not _STALE.fullmatch(name)}
    environment[SCRATCH_VARIABLE] = str(job.scratch)
    environment["OMP_NUM_THREADS"] = str(max(spec.threads for spec in job.workers))
    environment["PET_SIGNALS_TO_HANDLE"] = "SIGQUIT"
    # Left alone, gloo listens wherever the host's name resolves, if it does.
    interface = interface_of(rendezvous.address if rendezvous else "127.0.0.1")
    local = rendezvous is None or ipaddress.ip_address(rendezvous.address).is_loopback
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        if interface and (local or name not in environment):
            environment[name] = interface
    return environment


def interface_of(address: str) -> str | None:
    wanted = "127.0.0.1" if address.startswith("127.") else address.partition("%")[0]
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if entry.address.partition("%")[0] == wanted:
                return name
    return None
