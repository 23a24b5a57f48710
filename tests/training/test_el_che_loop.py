import os
import re
import subprocess
import sys
from pathlib import Path

import torch

from mpt import ElCheLoop

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_loop_el_che.py"


def test_the_example_deals_by_speed_and_ends_with_one_model(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", str(EXAMPLE)]
    done = subprocess.run(
        command, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}, capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stderr
    fast, slow = sorted(re.findall(r"rank (\d): (\d+) steps, accuracy ([\d.]+)", done.stdout))
    assert int(fast[1]) + int(slow[1]) == 3 * 64
    assert int(fast[1]) > int(slow[1])
    assert float(fast[2]) == float(slow[2]) > 0.9


def test_alone_it_gives_every_batch_of_the_epoch():
    loop = ElCheLoop(torch.nn.Linear(2, 2))
    seen = [(loop.step, indices) for indices in loop.batches(5, 2, epoch=1, shuffle=False)]
    assert seen == [(3, [0, 1]), (4, [2, 3]), (5, [4])]
