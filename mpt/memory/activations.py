"""How much memory and arithmetic one forward and backward pass takes, learnt by tracing it without data.

One block of each kind is traced, beside the first and the last, and the others replay its cost.
"""

import contextlib
import copy
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpt.config import PrecisionConfig
from mpt.config.globs import select
from mpt.devices.cpu import Cpu
from mpt.devices.local import Device, device_for
from mpt.errors import InputError
from mpt.memory.block_costs import BlockCosts, PartCost, block_kinds
from mpt.memory.data_flow import Behaviour, DataFlow
from mpt.memory.planner.inputs import Compute, Part, PassBytes, PassCost
from mpt.memory.samples import batch_bytes
from mpt.memory.shapes import AllocationCounter, without_data
from mpt.precision.autocast import AutocastState
from mpt.precision.modules import (
    checkpoint_modules,
    fp32_members,
    fp32_parameters,
    keep_fp32,
    outermost,
    repeated_blocks,
)

Loss = Callable[[Any, int], Tensor]  # of a batch and its number of samples

_HALF = torch.bfloat16  # fp16 takes the same room
_WORDS = {"fp32": "in fp32", "autocast": "in half precision", "cast": "on half weights"}


class _Traced(NamedTuple):
    samples: int
    peak: int
    boundary: int
    parts: list[PartCost]


class PassTracer:
    """Traces a model's passes as the planner asks for them. It never touches the model's own weights.

    `loss_of` gives the loss function for a copy of the model. `batches` holds a batch of the longest
    samples for each size to trace. Sizes beyond the first that takes over `ceiling` bytes are skipped.
    Of the blocks that compute alike, one is traced and the others replay its cost. A usual pass does
    `head_share` of the traced arithmetic after the blocks.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_of: Callable[[nn.Module], Loss],
        batches: Mapping[int, Any],
        precision: PrecisionConfig,
        *,
        on_gpu: bool,
        ceiling: int,
        head_share: float = 1.0,
        say: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.failure: str | None = None  # why the model cannot be traced, once that is known
        self.traced_blocks = 0  # calls of blocks that were traced, in all passes
        self._model, self._loss_of, self._batches, self._precision = model, loss_of, batches, precision
        self._on_gpu, self._ceiling, self._head_share, self._say = on_gpu, ceiling, head_share, say
        self._traced: dict[tuple[Compute, bool], PassCost | None] = {}
        self._seen = Behaviour()
        self._blocks = outermost(repeated_blocks(model))
        names = {module: name for name, module in model.named_modules()}
        self._names = [names[block] for block in self._blocks]
        kept, uses = fp32_parameters(model, precision.fp32_modules), Counter[Tensor]()
        self._always_fp32 = set()
        for name, parameter in model.named_parameters(remove_duplicate=False):
            uses[parameter] += 1
            self._always_fp32 |= {parameter} if name in kept else set()
        self._sharing = [i for i, block in enumerate(self._blocks) if _shares_weights(block, uses)]
        self._kinds = self._find_kinds(names)

    def watch(self, compute: Compute, checkpointing: bool) -> Behaviour:
        """Return what a pass does that bears on sharding. Call it before `pass_cost`."""
        self.pass_cost(compute, checkpointing)
        if self._sharing:
            self._seen.note("not_a_chain", f"{self._names[self._sharing[0]]} shares its weights")
        return self._seen

    def pass_cost(self, compute: Compute, checkpointing: bool) -> PassCost | None:
        """Return the cost of a pass, or None if it cannot be traced. `failure` then says why."""
        key = compute, checkpointing
        if key not in self._traced:
            self._say(f"Tracing a pass {_WORDS[compute]}{', with recomputation' * checkpointing}")
            self._traced[key] = self._try(compute, checkpointing)
        return self._traced[key]

    def _find_kinds(self, names: Mapping[nn.Module, str]) -> list[int]:
        globs = self._precision.gradient_checkpointing
        globs = globs if isinstance(globs, list) else []
        recomputed = select(globs, names.values(), "precision.gradient_checkpointing")
        marked = fp32_members(self._model, self._precision.fp32_modules)
        # The first block's input may have no gradient, and a pass peaks around the last block.
        unique = {0, len(self._blocks) - 1, *self._sharing}
        return block_kinds(
            self._blocks, marked, set(map(self._model.get_submodule, recomputed)), unique=unique
        )

    def _try(self, compute: Compute, checkpointing: bool) -> PassCost | None:
        try:
            return _as_cost(list(self._passes(compute, checkpointing)))
        except Exception as error:
            # A replayed block has no side effects, such as an attribute that the model reads later.
            if self._kinds != (all_unlike := list(range(len(self._blocks)))):
                self._kinds = all_unlike
                return self._try(compute, checkpointing)
            if isinstance(error, InputError):
                raise
            self.failure = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            return None

    def _passes(self, compute: Compute, checkpointing: bool) -> Iterator[_Traced]:
        model = self._prepared(compute, checkpointing)
        blocks, loss_of, flow = list(map(model.get_submodule, self._names)), self._loss_of(model), None
        if not self._traced:
            self._seen = Behaviour()
            flow = DataFlow(model, blocks, self._seen)
            model.register_forward_pre_hook(flow.begin_call)
        for samples, batch in sorted(self._batches.items()):
            traced, flow = self._trace(loss_of, blocks, flow, compute, batch, samples), None
            yield traced
            if traced.peak > self._ceiling:
                return

    def _prepared(self, compute: Compute, checkpointing: bool) -> nn.Module:
        section, blocks = self._precision, self._blocks

        def dtype_of(parameter: Tensor) -> torch.dtype:
            if not parameter.is_floating_point():
                return parameter.dtype
            in_half = compute == "cast" or (compute == "autocast" and not parameter.requires_grad)
            return _HALF if in_half and parameter not in self._always_fp32 else torch.float32

        twins = {blocks[index]: blocks[kind] for index, kind in enumerate(self._kinds) if kind != index}
        model = without_data(self._model, dtype_of, twins).train()
        keep_fp32(model, section.fp32_modules)
        if checkpointing:
            checkpoint_modules(model, section.gradient_checkpointing or True)
        for parameter in model.parameters():
            if parameter.requires_grad:
                # As in training, where each gradient is added to a buffer and freed as it arrives.
                parameter.register_post_accumulate_grad_hook(lambda arrived: setattr(arrived, "grad", None))
        return model

    def _trace(
        self,
        loss_of: Loss,
        blocks: list[nn.Module],
        flow: DataFlow | None,
        compute: Compute,
        batch: Any,
        samples: int,
    ) -> _Traced:
        half = compute != "fp32"
        emulated = half and not self._on_gpu and device_for("cpu").emulates(_HALF)
        state = functools.partial(
            AutocastState, "cpu", dtype=_HALF, fp32_ops=frozenset(self._precision.fp32_ops), emulated=emulated
        )
        batch = copy.deepcopy(batch)  # a step may change it in place
        counter = AllocationCounter()
        costs = BlockCosts(counter, self._kinds)

        def run(index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            call = functools.partial(costs.run, index, forward, args, kwargs)
            return flow.around_block(index, (args, kwargs), call) if flow and counter.watcher else call()

        with contextlib.ExitStack() as undo:
            for index, block in enumerate(blocks):
                undo.callback(setattr, block, "forward", forward := block.forward)
                block.forward = functools.update_wrapper(functools.partial(run, index, forward), forward)
            undo.enter_context(_gpu_kernels() if self._on_gpu else contextlib.nullcontext())
            with torch.random.fork_rng(devices=[]), counter:
                counter.watcher = flow.see if flow else None
                with state(enabled=half).restore():
                    loss = loss_of(batch, samples)
                counter.watcher = None
                costs.start_backward()
                if loss.requires_grad:
                    with state(enabled=False).restore():
                        loss.backward()
        if flow:
            flow.finish()
        self.traced_blocks += costs.traced
        peak, parts = costs.finish()
        parts[-1] = parts[-1]._replace(flops=self._head_share * parts[-1].flops)
        return _Traced(samples, peak + batch_bytes(batch), costs.boundary, parts)


def _shares_weights(block: nn.Module, uses: Counter[Tensor]) -> bool:
    own = Counter(parameter for _, parameter in block.named_parameters(remove_duplicate=False))
    return any(uses[parameter] > count for parameter, count in own.items())


def _as_cost(passes: list[_Traced]) -> PassCost:
    def curve(sizes: Iterator[int]) -> PassBytes:
        return PassBytes(tuple(zip((each.samples for each in passes), sizes, strict=True)))

    parts = (
        Part(
            sizes[-1].flops / passes[-1].samples,
            curve(s.kept for s in sizes),
            curve(s.passing for s in sizes),
        )
        for sizes in zip(*(each.parts for each in passes), strict=True)
    )
    return PassCost(
        curve(each.peak for each in passes), tuple(parts), curve(each.boundary for each in passes)
    )


@contextlib.contextmanager
def _gpu_kernels() -> Iterator[None]:
    """Make the CPU's operators keep what a GPU's would.

    The chunked head makes more logits at a time on a GPU. With dropout, the CPU's attention keeps the whole
    score matrix and a GPU's fused kernel does not. A torch function mode could not do this, since it is off
    while a checkpointed block is recomputed.
    """
    logits_block = Cpu.logits_block
    attention: Any = F.scaled_dot_product_attention

    def without_dropout(*args: Any, **kwargs: Any) -> Tensor:
        if len(args) > 4:
            return attention(*args[:4], 0.0, *args[5:], **kwargs)
        return attention(*args, **kwargs | {"dropout_p": 0.0})

    F.scaled_dot_product_attention, Cpu.logits_block = without_dropout, Device.logits_block
    try:
        yield
    finally:
        F.scaled_dot_product_attention, Cpu.logits_block = attention, logits_block
