"""The probe, which runs, times and compares trial passes. None of them leaves a mark on the model."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from mpt.cache import recall, remember
from mpt.devices.local import DTYPES, device_for, is_out_of_memory
from mpt.precision.emulation import HALVES, EagerMode, widen
from mpt.precision.gradients import has_non_finite
from mpt.precision.mode import Precision
from mpt.precision.replay import Forward, replaying, run_pass
from mpt.precision.weight_writes import WeightWrites
from mpt.runs.events import PrecisionTrial

if TYPE_CHECKING:
    from mpt.config import PrecisionConfig

_MOST_TIMED_PASSES, _TIMING_SECONDS = 5, 0.15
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
    loss_difference: float | None  # as a share of the reference's loss
    cosine: float | None
    modules: list[tuple[str, float]]  # with their cosines, worst first
    norm_ratio: float = 1.0  # of the gradient to the reference's


class Probe:
    """Runs one micro-batch in any precision. Its first pass also shows what a pass changes in the model.

    `place` puts the frozen weights on the device in a precision. `batch_key` tells this batch from others
    among remembered timings.
    """

    def __init__(
        self,
        model: nn.Module,
        forward: Forward,
        device: torch.device,
        config: "PrecisionConfig",
        batch_key: object = None,
        place: Callable[[str], None] = lambda precision: None,
    ) -> None:
        self.model, self.device = model, device_for(device)
        self.uses_tf32, self.has_run = config.tf32, False
        self.changed_buffers: set[str] = set()
        self.writes_weights = False  # to trainable ones, in the forward pass
        self._forward, self._config, self._batch_key, self._place = forward, config, batch_key, place
        self._writes = WeightWrites(model)

    def precision(self, name: str) -> Precision:
        return Precision(name, self.device.torch_device, self._config.fp32_ops)

    def run(self, name: str) -> None:
        """Run a forward and a backward pass as training would."""
        with self._trying(name) as precision:
            run_pass(self._watched_forward, precision)

    def result(self, name: str) -> PassResult:
        """Return the loss and gradients without dropout. fp16 gets about the scale that would settle."""
        scaler = self._config.scaler
        scale = scaler.initial_scale if name == "fp16" else 1.0
        floor = scaler.min_scale if name == "fp16" and scaler.strategy != "fixed" else scale
        while True:
            with self._trying(name) as precision:
                result = self._result(precision, scale)
            if result.finite or not math.isfinite(result.loss) or scale <= floor:
                return result
            scale = max(scale / 8, floor)

    def nudged_result(self, name: str) -> PassResult:
        """Return the result in fp32, with each weight moved by about as much as `name` would round it."""
        error, generator = torch.finfo(DTYPES[name]).eps / 2, torch.Generator().manual_seed(0)
        with self._trying("fp32") as precision:
            for weight in self.model.parameters():
                if weight.dtype == torch.float32:
                    factor = torch.empty(weight.shape).uniform_(1 - error, 1 + error, generator=generator)
                    weight.data = weight.data * factor.to(weight.device)
            return self._result(precision, 1.0)

    def seconds(self, name: str) -> float:
        """Return the time of the fastest of a few passes. It is remembered for this hardware and model."""
        self._place(name)
        key = [
            torch.__version__,
            self.device.describe().name,
            torch.get_num_threads(),
            self._config.tf32,
            [(type(module).__name__, "forward" in vars(module)) for module in self.model.modules()],
            [(each.shape, each.stride(), each.dtype, each.requires_grad) for each in self.model.parameters()],
            repr(self.precision(name)),
            self._batch_key,
        ]
        if not isinstance(seconds := recall("precision", key), float):
            remember("precision", key, seconds := self.time(name))
        return seconds

    def time(self, name: str) -> float:
        """Time passes afresh. The first in a precision is slow, so ask for a result or run one before."""
        seconds: list[float] = []
        with self._trying(name) as precision:
            while len(seconds) < _MOST_TIMED_PASSES and sum(seconds) < _TIMING_SECONDS:
                self.model.zero_grad()
                start = time.perf_counter()
                run_pass(self._watched_forward, precision)
                self.device.synchronize()
                seconds.append(time.perf_counter() - start)
        return min(seconds)

    def saved_bytes(self, name: str) -> int:
        """Return the memory that a forward pass keeps for its backward pass, beside the weights."""
        sizes: dict[int, int] = {}

        def measure(tensor: Tensor) -> Tensor:
            if tensor.layout == torch.strided:
                sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with self._trying(name) as precision, precision.forward():
            with torch.autograd.graph.saved_tensors_hooks(measure, lambda tensor: tensor):
                self._watched_forward()
            weights = {each.untyped_storage().data_ptr() for each in self.model.parameters()}
        return sum(size for address, size in sizes.items() if address not in weights)

    def compare(self, names: Collection[str] = DTYPES) -> list[PrecisionTrial]:
        """Compare each precision with fp32. One that cannot run, for memory or an op, is left out."""
        trials, reference = [], None
        for name in (name for name in DTYPES if name in names):
            try:
                result, seconds, memory = self.result(name), self.time(name), self.saved_bytes(name)
            except Exception as error:
                if name == "fp32" and not is_out_of_memory(error):
                    raise
                continue
            reference = result if name == "fp32" else reference
            found = agreement(reference, result) if reference else Agreement(None, None, [])
            trials.append(
                PrecisionTrial(
                    precision=name,
                    emulated=self.precision(name).emulated,
                    seconds=seconds,
                    memory_bytes=memory,
                    loss=result.loss if math.isfinite(result.loss) else None,
                    loss_difference=found.loss_difference,
                    gradient_cosine=found.cosine,
                    worst_modules=[] if name == "fp32" else list(found.modules[:3]),
                )
            )
        return trials

    @contextmanager
    def _trying(self, name: str) -> Iterator[Precision]:
        self._place(name)
        precision = self.precision(name)
        try:
            with replaying(self.model, precision):
                before = {} if self.has_run else {n: each.clone() for n, each in self.model.named_buffers()}
                yield precision
                self.changed_buffers |= {
                    key
                    for key, now in self.model.named_buffers()
                    if key in before and now.shape == before[key].shape and not torch.equal(now, before[key])
                }
                self.has_run = True
        finally:
            self.writes_weights |= self._writes.undo()

    def _watched_forward(self) -> Tensor:
        with self._writes.watching():
            return self._forward()

    def _result(self, precision: Precision, scale: float) -> PassResult:
        with without_dropout(self.model):
            loss = run_pass(self._watched_forward, precision, scale, _SameDraws()).item()
        gradients = sample_gradients(self.model)
        whole = (weight.grad for weight in self.model.parameters())
        finite = math.isfinite(loss) and not has_non_finite(whole)
        return PassResult(loss, {name: each.div_(scale) for name, each in gradients.items()}, finite)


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
    """Set every rate of dropout to 0. Fused kernels draw masks that depend on the dtype and the layout."""
    with ExitStack() as undo:
        for module in model.modules():
            is_dropout = isinstance(module, nn.modules.dropout._DropoutNd)
            for name, value in list(vars(module).items()):
                if isinstance(value, float) and ("dropout" in name or (is_dropout and name == "p")):
                    undo.callback(setattr, module, name, value)
                    setattr(module, name, 0.0)
        yield


def sample_gradients(model: nn.Module) -> dict[str, Tensor]:
    """Return a sample of each gradient that the model holds, by the name of its parameter."""
    return {n: sample_gradient(p.grad.to_dense()) for n, p in model.named_parameters() if p.grad is not None}


def sample_gradient(gradient: Tensor) -> Tensor:
    """Return some values, scaled to the whole gradient's norm, so that it keeps its weight in a cosine."""
    stride = _SAMPLE_STRIDE if gradient.numel() > _LARGEST_WHOLE else 1
    return gradient.flatten()[::stride].to("cpu", torch.float32, copy=True).mul_(math.sqrt(stride))


def agreement(reference: PassResult, other: PassResult) -> Agreement:
    """Measure how far a result strays from the reference."""
    difference = abs(other.loss - reference.loss) / (abs(reference.loss) or 1.0)
    loss_difference = difference if math.isfinite(difference) else None
    if not (reference.finite and other.finite):
        return Agreement(loss_difference, None, [])
    sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(3, dtype=torch.float64))
    for name, gradient in reference.gradients.items():
        left = gradient.double().flatten()
        right = other.gradients[name].double().flatten() if name in other.gradients else left * 0
        sums[name.rpartition(".")[0] or name] += torch.stack([left @ right, left @ left, right @ right])
    modules = sorted(((n, _cosine(each)) for n, each in sums.items() if each[1] > 0), key=lambda m: m[1])
    total = sum(sums.values(), torch.zeros(3, dtype=torch.float64))
    ratio = math.sqrt(total[2] / total[1]) if total[1] else 1.0
    return Agreement(loss_difference, _cosine(total), modules, ratio)


def _cosine(sums: Tensor) -> float:
    dot, left, right = sums.tolist()
    return min(1.0, dot / math.sqrt(left * right)) if left * right else float(left == right)
