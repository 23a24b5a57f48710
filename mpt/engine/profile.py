"""What the dry run has found out about each worker, from which the engine is chosen."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mpt.config import Config
from mpt.devices.kinds import is_host
from mpt.runs.events import WorkerPlan


@dataclass
class WorkerProfile:
    plan: WorkerPlan
    requested: str  # precision
    launch: str  # the same for the workers of one launcher
    layout_seconds: tuple[float, float] | None  # a pass with contiguous weights, and with channels_last
    live_buffers: set[str]  # the buffers that a pass changes
    writes_weights: bool  # in its forward pass
    scalars: list[str]  # that its step logs
    fixed_seconds: float  # the cost of a pass, whatever its samples
    by_tokens: bool = False  # its samples' lengths are known, and may decide its share
    speed: float | None = None  # in tokens of cost a second, for the shares of the first steps

    def state_dict(self) -> dict[str, Any]:
        """What a resume needs in order to choose the same precision and pass size on the same hardware."""
        return {
            "hardware": self.plan.hardware,
            "requested": self.requested,
            "precision": self.plan.precision,
            "micro_batch_tokens": self.plan.micro_batch_tokens,
        }


def on_one_cpu_host(profiles: Sequence[WorkerProfile]) -> bool:
    return all(is_host(p.plan.device) for p in profiles) and len({p.launch for p in profiles}) == 1


def policy_in_force(config: Config, workers: int) -> str:
    section = config.distributed
    no_windows = workers == 1 or section.el_che.max_anchor == 0
    return "balanced" if section.policy == "el-che" and no_windows else section.policy


def takes_local_steps(config: Config, workers: int) -> bool:
    return policy_in_force(config, workers) == "el-che" and config.distributed.el_che.average == "weights"
