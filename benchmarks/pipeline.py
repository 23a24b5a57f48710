"""The speed of pipeline stages and of streamed blocks, on CPU workers of one thread each.

    python benchmarks/pipeline.py stages      # against one worker with room for all
    python benchmarks/pipeline.py streaming   # half of the blocks, against holding them all
    python benchmarks/pipeline.py planner     # its choice against each arrangement, on loopback
    python benchmarks/pipeline.py slow-link   # the same at a gigabit a second; needs root and iproute2
    python benchmarks/pipeline.py torch       # what torch's own Schedule1F1B refuses

The job is SmolLM2-135M-Instruct on conversations, in steps of twelve or more passes. A figure is the time of
the steps after the first, which hold the same samples in every arrangement. The arrangements take turns.
"""

import argparse
import contextlib
import json
import os
import secrets
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

from conversations import conversations
from huggingface_hub import snapshot_download
from memory_plan import LLAMA, MPT

SLOWDOWN = 2.3
ADDRESSES = ("10.77.0.1", "10.77.0.2")
ONE = {"device": "cpu", "threads": 1}
SLOW = ONE | {"slowdown": SLOWDOWN}
STAGES = {"sharding": "pipeline"}


class Job:
    def __init__(self, folder: Path, options: argparse.Namespace) -> None:
        self._folder, self._options = folder, options
        # Now, since the namespaces cannot reach the hub.
        snapshot_download(LLAMA, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        lines = (json.dumps(record) + "\n" for record in conversations()[:400])
        (folder / "chats.jsonl").write_text("".join(lines))

    def seconds(self, distributed: dict, hosts: tuple[str, ...] = (), **keys: dict) -> tuple[float, str]:
        """Train, on each of `hosts` if any are given. Return a step's time, and what was chosen."""
        options, folder = self._options, Path(tempfile.mkdtemp(dir=self._folder))
        config = {
            "model": {"hf": LLAMA} | ({} if options.full else {"lora": {"targets": ["all-linear"]}}),
            "data": {"train": str(self._folder / "chats.jsonl"), "max_length": options.tokens},
            "optimizer": {"lr": 1e-5},
            "train": {
                "steps": options.steps,
                "batch_size": options.batch_size,
                "micro_batch_tokens": options.tokens,
            },
            "precision": {"mode": options.precision} | keys.get("precision", {}),
            "distributed": {"shared_memory": False} | distributed,
            "checkpoint": {"every": None},
            "log": {"answers": 0},
        }
        (folder / "train.yaml").write_text(json.dumps(config))
        command = [MPT, "train", folder / "train.yaml", "--run-dir", folder / "run"]
        node = ["--nnodes", "2", "--rdzv-endpoint", f"{ADDRESSES[0]}:29400", "--node-rank"]
        commands = [["ip", "netns", "exec", host, *command, *node, str(n)] for n, host in enumerate(hosts)]
        environment = os.environ | {"MPT_JOIN_TOKEN": secrets.token_hex(16), "HF_HUB_OFFLINE": "1"}
        with (folder / "log").open("w") as log:
            running = [
                subprocess.Popen(each, stdout=log, stderr=log, env=environment)
                for each in commands or [command]
            ]
        if {each.wait() for each in running} != {0}:
            raise RuntimeError((folder / "log").read_text())
        events = map(json.loads, (folder / "run/events/workers.jsonl").read_text().splitlines())
        ends = [end for event in events if event["event"] == "steps" for end in event["seconds"]]
        report = json.loads((folder / "run/report.json").read_text())
        blocks = "+".join(str(worker["blocks"]) for worker in report["workers"])
        return (ends[-1] - ends[0]) / (len(ends) - 1), f"{report['sharding']}, {blocks} blocks"


def compare(job: Job, cases: dict[str, tuple[dict, dict]], rounds: int) -> None:
    """Print each case's speed against the first case's of the same round."""
    found = [{name: job.seconds(each, **keys) for name, (each, keys) in cases.items()} for _ in range(rounds)]
    baseline = next(iter(cases))
    for name in cases:
        ratios = [timed[baseline][0] / timed[name][0] for timed in found]
        seconds = statistics.median(timed[name][0] for timed in found)
        spread = f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{name}: {seconds:.2f} s a step, {spread}; {found[-1][name][1]}", flush=True)


@contextlib.contextmanager
def gigabit_hosts() -> Iterator[tuple[str, ...]]:
    """Yield two new network namespaces, joined to each other alone."""

    def run(command: str) -> None:
        subprocess.run(command.split(), check=True)

    names = tuple(f"mpt-bench-{secrets.token_hex(4)}" for _ in ADDRESSES)
    with contextlib.ExitStack() as undo:
        for name in names:
            run(f"ip netns add {name}")
            undo.callback(run, f"ip netns delete {name}")
        run(f"ip -n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            run(f"ip -n {name} address add {address}/24 dev wire")
            run(f"ip -n {name} link set wire up")
            run(f"ip -n {name} link set lo up")
            run(f"tc -n {name} qdisc add dev wire root tbf rate 1gbit burst 1mb latency 50ms")
        yield names


def try_torchs_schedule(rank: int, store: str) -> None:
    import torch
    import torch.distributed as dist
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    def schedule(passes: int) -> tuple[PipelineStage, Schedule1F1B]:
        stage = PipelineStage(torch.nn.Linear(8, 8), rank, 2, torch.device("cpu"))
        return stage, Schedule1F1B(stage, passes, loss_fn=torch.nn.functional.mse_loss)

    def step(passes: Schedule1F1B, length: int) -> None:
        batch = torch.randn(12, length, 8)
        passes.step(target=batch) if rank else passes.step(batch)

    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2, timeout=timedelta(seconds=20))
    stage, twelve = schedule(12)
    step(twelve, 16)
    print(f"stage {rank}: {len(stage.grad_recv_info)} buffers for the gradients of twelve passes\n", end="")
    tries = {"a step of one pass": lambda: schedule(1), "a pass of another length": lambda: step(twelve, 9)}
    for name, attempt in tries.items():
        try:
            attempt()
            print(f"stage {rank}, {name}: works")
        except (ValueError, RuntimeError) as error:
            print(f"stage {rank}, {name}: {type(error).__name__}: {str(error).strip().splitlines()[0]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["stages", "streaming", "planner", "slow-link", "torch"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=256, help="in a pass, and in a conversation at most")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--sharding", nargs="+", default=["full", "pipeline", "none", "auto"])
    parser.add_argument("--full", action="store_true", help="train every weight, with no LoRA")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as undo:
        if options.part == "torch":
            import torch.multiprocessing

            torch.multiprocessing.spawn(try_torchs_schedule, (f"{scratch}/store",), nprocs=2)
            return
        if options.part == "stages":
            cases = {
                "one worker": ({"workers": [ONE]}, {}),
                "two equal stages": ({"workers": [ONE, ONE]} | STAGES, {}),
                f"stages at {SLOWDOWN} to 1": ({"workers": [ONE, SLOW]} | STAGES, {}),
            }
        elif options.part == "streaming":
            keys = {"precision": {"gradient_checkpointing": True}}
            cases = {
                "all blocks held": ({"workers": [ONE]}, keys),
                "half streamed": ({"workers": [ONE | {"streamed_blocks": 15}], "offload": "frozen"}, keys),
            }
        else:
            keys = {"hosts": undo.enter_context(gigabit_hosts())} if options.part == "slow-link" else {}
            workers = [ONE] if keys else [ONE, ONE]
            cases = {
                f"sharding: {name}": ({"workers": workers, "sharding": name}, keys)
                for name in options.sharding
            }
        compare(Job(Path(scratch), options), cases, options.rounds)


if __name__ == "__main__":
    main()
