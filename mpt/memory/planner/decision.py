"""A plan together with what the user is told of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from mpt.config import Config
from mpt.memory.planner.advice import ways_to_fit, ways_to_go_faster
from mpt.memory.planner.choice import best_plans, leanest_plan
from mpt.memory.planner.explain import describe_misfit, describe_obstacles, describe_plan, describe_time
from mpt.memory.planner.inputs import PlannedDevice, Workload
from mpt.worker.memory_plan import MemoryPlan


@dataclass(frozen=True)
class Decision:
    fits: bool
    plan: MemoryPlan  # where nothing fits, the arrangement that comes closest
    summary: list[str] = field(default_factory=list)  # what was chosen and what it costs, or what is lacking
    suggestions: list[str] = field(default_factory=list)  # each would fit, or would be faster
    caveats: list[str] = field(default_factory=list)  # what the estimate leaves out or assumes
    timing: str = ""  # how long a step should take, and how long the runner-up's would

    @property
    def message(self) -> str:
        return "\n".join(filter(None, [*self.summary, self.timing, self.offers]))

    @property
    def offers(self) -> str:
        if not self.suggestions:
            return ""
        lead = "It would be faster, with another result, with" if self.fits else "It would fit with"
        return "\n  - ".join([f"{lead} any one of:", *self.suggestions])


def decide(config: Config, workload: Workload, devices: Sequence[PlannedDevice]) -> Decision:
    if not (plans := best_plans(workload, devices)):
        summary = [describe_misfit(workload, devices), *describe_obstacles(config, workload, devices)]
        ways = ways_to_fit(config, workload, devices)
        return Decision(False, leanest_plan(workload, devices), summary, ways)
    plan = plans[0]
    ways = ways_to_go_faster(config, workload, devices, plan)
    return Decision(
        True, plan, describe_plan(plan, workload, devices), ways, timing=describe_time(plans, devices)
    )
