"""What one sync costs at 2, 4 and 8 workers and over a slow link, and what that implies at 8 and 64.

The slow link is a rate-limited veth pair between two network namespaces that this script makes and
removes. That needs root and iproute2, and is left out without them.
"""

import argparse
import contextlib
import json
import math
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from mpt.devices.cores import core_budget
from mpt.distributed.collective_reducer import CollectiveReducer
from mpt.distributed.group import Group
from mpt.distributed.reducer import BufferSizes
from mpt.distributed.shared_memory import open_shared_memory
from mpt.distributed.shared_reducer import SharedAllReduce, bytes_needed
from mpt.distributed.step_stats import StepStats
from mpt_cli.views.terminal import heading, make_console, show, table, text

SIZES = (1, 500_000, 3_300_000)
STATS = 16
# The cluster on paper: the largest size above, and every second worker slower.
STEP_SECONDS, SLOWDOWN = 0.25, 2.3


def member(rank: int, workers: int, folder: str, interface: str, repeats: int) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = interface
    torch.set_num_threads(1)
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", store, timedelta(seconds=120), rank=rank, world_size=workers)
    group, stats, costs = Group(), StepStats(STATS), {}
    for size in SIZES:
        sizes = BufferSizes(size, 0, STATS)
        memory = open_shared_memory(group, bytes_needed(sizes, workers)) if interface == "lo" else None
        shared = [SharedAllReduce(group, sizes, memory)] if memory else []
        for reducer in (*shared, CollectiveReducer(group, sizes, torch.device("cpu"))):
            times = []
            for _ in range(1 + repeats):
                group.barrier()
                start = time.perf_counter()
                reducer.reduce(stats)
                times.append(time.perf_counter() - start)
            costs.setdefault(reducer.name, []).append(statistics.median(times[1:]))
            reducer.close()
    if rank == 0:
        Path(folder, "costs.json").write_text(json.dumps(costs))
    dist.destroy_process_group()


def on_one_host(workers: int, repeats: int) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            member, (workers, folder, "lo", repeats), workers, start_method="forkserver"
        )
        return json.loads(Path(folder, "costs.json").read_text())


@contextlib.contextmanager
def two_namespaces(megabits: int) -> Iterator[list[str]]:
    """Joined to each other and to nothing else."""
    names = [f"mpt-sync-{os.getpid()}-{side}" for side in range(2)]

    def run(command: str) -> None:
        subprocess.run(command.split(), check=True, capture_output=True, text=True)

    with contextlib.ExitStack() as made:
        for name in names:
            run(f"ip netns add {name}")
            made.callback(run, f"ip netns delete {name}")
        run(f"ip -n {names[0]} link add link0 type veth peer name link0 netns {names[1]}")
        for side, name in enumerate(names, 1):
            run(f"ip -n {name} address add 192.168.77.{side}/30 dev link0")
            run(f"ip -n {name} link set link0 up")
            run(f"ip -n {name} link set lo up")
            run(f"tc -n {name} qdisc add dev link0 root tbf rate {megabits}mbit burst 128kb latency 100ms")
        yield names


def over_slow_link(megabits: int, repeats: int) -> list[float]:
    with two_namespaces(megabits) as names, tempfile.TemporaryDirectory() as folder:
        own = [sys.executable, __file__, f"--repeats={repeats}", "--member"]
        ends = [
            subprocess.Popen(["ip", "netns", "exec", name, *own, str(rank), folder])
            for rank, name in enumerate(names)
        ]
        statuses = [end.wait() for end in ends]
        if any(statuses):
            sys.exit("a worker on the slow link failed")
        return json.loads(Path(folder, "costs.json").read_text())["gloo"]


def on_paper(link: str, pair_costs: list[float], workers: int) -> list[str]:
    """A ring sum: latency grows with the workers, and each sends 2(n − 1) ÷ n of the weights."""
    latency, transfer = pair_costs[0], pair_costs[-1] - pair_costs[0]
    sync = (workers - 1) * latency + 2 * (workers - 1) / workers * transfer
    ideal = STEP_SECONDS / statistics.fmean([1, 1 / SLOWDOWN])
    ddp, balanced = ideal / (STEP_SECONDS * SLOWDOWN + sync), ideal / (ideal + sync)
    window = math.ceil(sync / ideal)
    # Past three steps, a window costs more in loss than its speed gives back.
    winner = "balanced" if balanced >= 0.9 else "el-che" if window <= 3 else "el-che, with a larger batch"
    return [
        link,
        str(workers),
        f"{sync * 1000:,.0f} ms",
        f"{ddp:.0%}",
        f"{balanced:.0%}",
        str(window),
        winner,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="*", default=[4, 8], help="beside 2")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--megabits", type=int, default=200, help="a second, on the slow link")
    parser.add_argument("--member", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.member:
        return member(int(options.member[0]), 2, options.member[1], "link0", options.repeats)
    multiprocessing.set_forkserver_preload(
        ["mpt.distributed.shared_reducer", "mpt.distributed.collective_reducer"]
    )
    costs = {
        (link, workers): times
        for workers in sorted({2, *options.workers})
        for link, times in on_one_host(workers, options.repeats).items()
    }
    console = make_console()
    try:
        if os.geteuid() or not (shutil.which("ip") and shutil.which("tc")):
            show(console, text("No slow link: it needs root and iproute2."))
        else:
            costs[f"gloo, {options.megabits} Mbit/s", 2] = over_slow_link(options.megabits, options.repeats)
    except subprocess.CalledProcessError as error:
        show(console, text(f"No slow link: `{' '.join(error.cmd)}` said {error.stderr.strip()}"))
    rows = [
        [link, str(n), *(f"{1000 * cost:,.2f}" for cost in times)]
        for (link, n), times in sorted(costs.items())
    ]
    title = heading(f"Median ms a sync, by fp32 values summed, on {core_budget()} cores")
    show(console, title, table(["link", "workers", *(f"{size:,}" for size in SIZES)], rows))
    pairs = {link: times for (link, n), times in costs.items() if n == 2 and link.startswith("gloo")}
    show(
        console,
        heading("On paper, from the two-worker figures"),
        text(
            f"{SIZES[-1]:,} weights; {STEP_SECONDS} s for a fast worker's equal share; half the workers "
            f"{SLOWDOWN}× slower. Percentages are of the summed speed; the window is the steps that hide "
            "el-che's sync."
        ),
        table(
            ["link", "workers", "sync", "ddp", "balanced", "window", "wins"],
            [on_paper(link, times, n) for link, times in pairs.items() for n in (8, 64)],
        ),
    )


if __name__ == "__main__":
    main()
