"""Which arrangements would change a job's maths, lose some of its state, or fail in the middle of it."""

from collections.abc import Iterator

from torch import nn

from mpt.config import Config
from mpt.config.sharding import Mode
from mpt.memory.data_flow import Behaviour
from mpt.memory.planner.inputs import Obstacle

STAGES: tuple[Mode, ...] = (("pipeline", "none"),)
STREAMING: tuple[Mode, ...] = (("none", "frozen"),)
OWNED: tuple[Mode, ...] = (("optimizer", "none"), ("optimizer", "optimizer"))
GATHERED: tuple[Mode, ...] = (("full", "none"), ("full", "weights"))
SKIPPED_BLOCKS = Obstacle(
    "records without pictures leave the vision tower's blocks out",
    GATHERED + STAGES,
    refused=GATHERED + STAGES,
)


def find_obstacles(
    config: Config, model: nn.Module, whole_batch: bool, seen: Behaviour, is_traced: bool
) -> list[Obstacle]:
    """Return the job's obstacles. If the pass was not traced to its end, `seen` is only a part of it."""
    moving = STAGES + STREAMING
    found = [
        Obstacle(seen.writes_trainable, OWNED + GATHERED + STAGES, refused=STAGES),
        Obstacle(seen.writes_frozen, GATHERED + moving, refused=moving),
        Obstacle(seen.reads_outside, GATHERED + moving, refused=moving),
        Obstacle(seen.leaks, GATHERED + STAGES, refused=STAGES),
        Obstacle(seen.not_a_chain, STAGES, refused=STAGES),
        *_doubts(config, model, seen, is_traced),
    ]
    if whole_batch:
        found.append(Obstacle("its loss is over the whole batch", STAGES, refused=STAGES))
    return [each for each in found if each.reason]


def _doubts(config: Config, model: nn.Module, seen: Behaviour, is_traced: bool) -> Iterator[Obstacle]:
    """Yield what one pass cannot settle. The user may know better, and name the mode."""
    if config.model.hf is None:
        yield Obstacle(seen.varies, GATHERED + STAGES)
        if any(seen.idle_blocks):
            yield Obstacle("a pass leaves some of the model's blocks out", GATHERED + STAGES)
    elif any(getattr(module, "layerdrop", 0) for module in model.modules()):
        yield Obstacle("the model's layerdrop skips blocks at random", GATHERED + STAGES)
    if not is_traced:
        own_code = config.step is not None or config.model.hf is None
        yield Obstacle("a pass cannot be traced", STAGES + STREAMING * own_code)
    if config.step and not config.model.lora and not all(each.requires_grad for each in model.parameters()):
        yield Obstacle("your step may change the frozen weights in a later pass", STAGES + STREAMING)
