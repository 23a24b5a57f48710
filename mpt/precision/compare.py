"""One batch in several precisions: time, memory, and how far each strays from fp32."""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from mpt.devices.local import DTYPES, is_out_of_memory
from mpt.precision.emulation import HALVES, EagerMode, widen
from mpt.precision.gradients import has_non_finite
from mpt.precision.mode import Precision
from mpt.precision.placement import FrozenWeights
from mpt.precision.replay import Forward, replaying, run_pass
from mpt.runs.events import PrecisionTrial

if TYPE_CHECKING:
    from mpt.config import PrecisionConfig

_TIMED_PASSES = 5
_TIMING_SECONDS = 0.3
# Gradients are compared on the host, so a large one stands for itself by a sample. The stride is a prime,
# so that it reaches every column.
_LARGEST_WHOLE, _SAMPLE_STRIDE = 2**18, 31


@dataclass(frozen=True)
class PassResult:
    loss: float
    gradients: dict[str, Tensor]  # samples of them: unscaled fp32, on the CPU, by parameter name
    finite: bool


@dataclass(frozen=True)
class Agreement:
    loss_difference: float | None
    cosine: float | None
    modules: list[tuple[str, float]]  # with their cosines, worst first


class _SameDraws(EagerMode):
    """Draws random numbers in fp32. One seed gives other numbers in each dtype."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__ if hasattr(func, "overloadpacket") else ""
        if name in ("normal_", "uniform_", "bernoulli_") and args[0].dtype in HALVES:
            return args[0].copy_(func(*map(widen, args), **kwargs))
        if name in ("rand", "randn", "rand_like", "randn_like"):
            dtype = kwargs.get("dtype") or getattr(args[0], "dtype", None)
            if dtype in HALVES:
                return func(*args, **{**kwargs, "dtype": torch.float32}).to(dtype)
        return func(*args, **kwargs)


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Fused dropout and attention kernels draw masks that depend on the dtype and the layout."""
    with ExitStack() as undo:
        for module in model.modules():
            is_dropout = isinstance(module, nn.modules.dropout._DropoutNd)
            for name, value in list(vars(module).items()):
                if isinstance(value, float) and ("dropout" in name or (is_dropout and name == "p")):
                    undo.callback(setattr, module, name, value)
                    setattr(module, name, 0.0)
        yield


def pass_result(model: nn.Module, forward: Forward, precision: Precision, scale: float = 1.0) -> PassResult:
    with replaying(model, precision), without_dropout(model):
        loss = run_pass(forward, precision, scale, _SameDraws()).item()
        whole = {name: p.grad.to_dense() for name, p in model.named_parameters() if p.grad is not None}
        finite = math.isfinite(loss) and not has_non_finite(whole.values())
        return PassResult(
            loss, {name: sample_gradient(each).div_(scale) for name, each in whole.items()}, finite
        )


def sample_gradient(gradient: Tensor) -> Tensor:
    """Its sum of squares is about the whole gradient's, so that each tensor keeps its weight in a cosine."""
    stride = _SAMPLE_STRIDE if gradient.numel() > _LARGEST_WHOLE else 1
    return gradient.flatten()[::stride].to("cpu", torch.float32, copy=True).mul_(math.sqrt(stride))


def settled_result(
    model: nn.Module, forward: Forward, precision: Precision, config: "PrecisionConfig"
) -> PassResult:
    """The pass's result; in fp16, at about the scale that the scaler would settle on."""
    if precision.name != "fp16":
        return pass_result(model, forward, precision)
    scale = config.scaler.initial_scale
    floor = scale if config.scaler.strategy == "fixed" else config.scaler.min_scale
    while True:
        result = pass_result(model, forward, precision, scale)
        if result.finite or not math.isfinite(result.loss) or scale <= floor:
            return result
        scale = max(scale / 8, floor)


def _cosine(sums: Tensor) -> float:
    dot, left, right = sums.tolist()
    return min(1.0, dot / math.sqrt(left * right)) if left * right else float(left == right)


def agreement(reference: PassResult, other: PassResult) -> Agreement:
    difference = abs(other.loss - reference.loss) / (abs(reference.loss) or 1.0)
    loss_difference = difference if math.isfinite(difference) else None
    if not (reference.finite and other.finite):
        return Agreement(loss_difference, None, [])
    sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(3, dtype=torch.float64))
    for name, gradient in reference.gradients.items():
        left = gradient.double().flatten()
        right = other.gradients[name].double().flatten() if name in other.gradients else left * 0
        sums[name.rpartition(".")[0] or name] += torch.stack([left @ right, left @ left, right @ right])
    modules = [(name, _cosine(each)) for name, each in sums.items() if each[1] > 0]
    whole = _cosine(sum(sums.values(), torch.zeros(3, dtype=torch.float64)))
    return Agreement(loss_difference, whole, sorted(modules, key=lambda each: each[1]))


def time_pass(model: nn.Module, forward: Forward, precision: Precision) -> float:
    """Seconds for forward and backward: the best of a few passes, after one that warms up."""
    seconds: list[float] = []
    with replaying(model, precision):
        while len(seconds) < 2 or (len(seconds) <= _TIMED_PASSES and sum(seconds[1:]) < _TIMING_SECONDS):
            model.zero_grad()
            start = time.perf_counter()
            run_pass(forward, precision)
            if precision.device.type == "cuda":
                torch.cuda.synchronize(precision.device)
            seconds.append(time.perf_counter() - start)
    return min(seconds[1:])


def saved_bytes(model: nn.Module, forward: Forward, precision: Precision) -> int:
    """The memory that a forward pass keeps for its backward pass, beside the weights."""
    sizes: dict[int, int] = {}

    def measure(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with replaying(model, precision), precision.forward():
        with torch.autograd.graph.saved_tensors_hooks(measure, lambda tensor: tensor):
            forward()
        weights = {each.untyped_storage().data_ptr() for each in model.parameters()}
    return sum(size for address, size in sizes.items() if address not in weights)


def compare_precisions(
    model: nn.Module,
    forward: Forward,
    device: torch.device,
    config: "PrecisionConfig",
    *,
    frozen: FrozenWeights | None = None,
    fitting: Collection[str] = DTYPES,
) -> list[PrecisionTrial]:
    """fp32 first, then each half precision. One that cannot run, for memory or an op, is left out."""
    trials, reference = [], None
    for name in (name for name in DTYPES if name in fitting):
        precision = Precision(name, device, config.fp32_ops)
        try:
            if frozen:
                frozen.place(name)
            result = settled_result(model, forward, precision, config)
            seconds, memory = time_pass(model, forward, precision), saved_bytes(model, forward, precision)
        except Exception as error:
            if name == "fp32" and not is_out_of_memory(error):
                raise
            continue
        if name == "fp32":
            reference = result
        found = agreement(reference, result) if reference else Agreement(None, None, [])
        trials.append(
            PrecisionTrial(
                precision=name,
                emulated=precision.emulated,
                seconds=seconds,
                memory_bytes=memory,
                loss=result.loss if math.isfinite(result.loss) else None,
                loss_difference=found.loss_difference,
                gradient_cosine=found.cosine,
                worst_modules=[] if name == "fp32" else list(found.modules[:3]),
            )
        )
    return trials
