"""`--profile`: a torch profiler trace of a few rounds on each worker."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from mpt.devices.local import device_for

ROUNDS = 5
SKIPPED_ROUNDS = 4


@contextlib.contextmanager
def profiling(trace: Path | None, device: torch.device, steps_left: int) -> Iterator[Callable[[], None]]:
    """Yields what to call after each round."""
    if trace is None:
        yield lambda: None
        return
    from torch.profiler import ProfilerActivity, profile, schedule

    trace.parent.mkdir(parents=True, exist_ok=True)
    skipped = min(SKIPPED_ROUNDS, max(0, steps_left - ROUNDS))
    with profile(
        activities=[getattr(ProfilerActivity, name) for name in device_for(device).profiler_activities],
        schedule=schedule(wait=max(0, skipped - 1), warmup=min(1, skipped), active=ROUNDS, repeat=1),
        on_trace_ready=lambda profiler: profiler.export_chrome_trace(str(trace)),
        record_shapes=True,
    ) as profiler:
        yield profiler.step
