"""A pretend GPU, on which mpt's CUDA branches run without one.

Tensors stay on the CPU, and those sent to "cuda" are marked and claim to be there. As on a GPU, an op over
both kinds raises. So does using a tensor on a stream that has not waited for the stream that wrote it.
Its memory fills up, and its generation decides which of `pretend_kernels` run. It counts operations, the
bytes that they move, and every wait of the host for the device. NCCL and timing are not modelled.
One process may have a second card, with a size and a generation of its own.
"""

import contextlib
import math
import os
import platform
import re
import subprocess
import threading
import time
import warnings
import weakref
from datetime import timedelta
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._C import TensorBase
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves

from mpt.devices.local import device_for
from mpt.distributed.backend import Backend, start_nccl
from mpt.distributed.collective_reducer import CollectiveReducer, cut_buckets
from mpt.distributed.group import lone_group
from mpt.distributed.reducer import BufferSizes
from mpt.distributed.step_stats import StepStats
from mpt.fastpath.varlen import choose_kernel
from mpt.memory.planner.inputs import Speeds
from mpt.precision.emulation import EagerMode
from tests.support import pretend_kernels
from tests.support.pool import StandInContext, train_on_rank

CPU = torch.device("cpu")
# Tensors that torch makes for itself in C++ could be meant for either side.
HOST, GPU, EITHER = "host", "gpu", "either"
FACTORIES = ("empty", "zeros", "ones", "full", "arange", "tensor", "rand", "randn", "empty_like", "as_tensor")
AUTOCAST = ("autocast", "is_autocast_enabled", "get_autocast_dtype")
MAY_MIX = ("copy_", "_foreach_copy_", "index", "index_put", "index_put_", "set_")
PRODUCTS = re.compile(r"(add|badd)?b?mm_?|convolution.*|.*(attention|varlen_attn).*")
LOOKUPS = ("index", "index_select", "gather", "embedding")  # they read only what they return
ALLOCATIONS = re.compile(r"(new_)?empty.*|_unsafe_view")


def memory(tensor):
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def side(tensor):
    return getattr(memory(tensor), "side", HOST)


def card_of(tensor):
    """The `PretendGpu` that holds a tensor, or else the current one."""
    return getattr(memory(tensor), "card", None) or PretendGpu.current.card()


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def makes_host_wait(func, given, written):
    """Of an op that involves the GPU: whether the host needs one of its values, or its output's size."""
    name = func.overloadpacket.__name__
    if name.startswith(("index_put", "_index_put")) or name == "index":
        indices = [each for each in given["indices"] if each is not None]
        fills = len(indices) == 1 and name != "index" and side(given["values"]) != GPU
        return any(side(each) == HOST or (each.dtype == torch.bool and not fills) for each in indices)
    if name == "copy_" and side(given["src"]) == HOST and given["src"].ndim:
        return not given.get("non_blocking")
    if {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(func.tags):
        return given.get("output_size") is None
    return any(side(each) == HOST for each in written)


def bytes_moved(func, inputs, outputs):
    """What an op reads and writes, unless it is a matrix product, or attention."""
    name = func.overloadpacket.__name__
    if func.is_view or PRODUCTS.fullmatch(name) or ALLOCATIONS.fullmatch(name):
        return 0
    if name in LOOKUPS:
        inputs = outputs
    elif name in ("copy_", "zero_", "fill_") or name.startswith("new_") or name.endswith("_like"):
        inputs = inputs[1:]
    sizes = (
        math.prod(size for size, step in zip(each.shape, each.stride(), strict=True) if step) * each.itemsize
        for each in (*inputs, *outputs)
        if each.layout == torch.strided
    )
    return sum(sizes)


def on_cpu(function):
    return lambda device_type="cuda", *args, **kwargs: function("cpu", *args, **kwargs)


class Copy(NamedTuple):
    to: str
    dtype: torch.dtype
    elements: int
    on_side_stream: bool


class BetweenCards(torch.autograd.Function):
    """A copy to another card, whose gradient comes back."""

    @staticmethod
    def forward(ctx, tensor, device):
        ctx.source = tensor.device
        return tensor.detach().to(device)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.to(ctx.source), None


class Stream:
    def __init__(self, device=None):
        self.ops = 0
        self.finished = 0  # how many of them the host has waited for
        self.awaited = {}  # the same, of each other stream, for this one

    def wait_stream(self, other):
        self.awaited[other] = other.ops

    def wait_event(self, event):
        self.awaited[event.stream] = max(event.op, self.awaited.get(event.stream, 0))

    def synchronize(self):
        self.reach(self.ops)

    def reach(self, op):
        """Have the host wait, if need be, until this many ops are done."""
        if op > self.finished:
            PretendGpu.current.count_wait()
            self.finished = op

    def may_use(self, tensor):
        writer, op = getattr(memory(tensor), "written", (self, 0))
        return writer is self or op <= max(writer.finished, self.awaited.get(writer, 0))


class Event:
    def __init__(self, enable_timing):
        self.time = None

    def record(self, stream=None):
        self.time, self.stream = time.perf_counter(), stream or PretendGpu.current.current_stream()
        self.op = self.stream.ops

    def synchronize(self):
        self.stream.reach(self.op)

    def elapsed_time(self, end):
        return (end.time - self.time) * 1000


class Rules(EagerMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name, stream = kwargs or {}, func.overloadpacket.__name__, self.gpu.current_stream()
        inputs = tensors_in((args, kwargs))
        given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
        changed = [
            each.name for each in func._schema.arguments if each.alias_info and each.alias_info.is_write
        ]
        written = tensors_in([given.get(key) for key in changed])
        on_gpu = [each for each in inputs if side(each) == GPU]
        # A CPU scalar may be read by a GPU op, but not written by one.
        on_host = [each for each in (*written, *(t for t in inputs if t.ndim)) if side(each) == HOST]
        if on_gpu and on_host and name not in MAY_MIX:
            raise AssertionError(f"{func} was given tensors on both the CPU and the GPU")
        if len(set(map(card_of, on_gpu))) > 1 and name not in ("copy_", "set_"):
            raise AssertionError(f"{func} was given tensors on two GPUs")
        if not all(map(stream.may_use, on_gpu)):
            raise AssertionError(f"{func} races with the stream that wrote its input")
        if on_gpu and makes_host_wait(func, given, written):
            self.gpu.wait()

        if name == "copy_" and on_host and side(args[0]) == GPU and stream is not self.gpu._default:
            self.gpu.log.append(Copy("cuda", args[0].dtype, args[0].numel(), on_side_stream=True))
        with self.gpu.inside_kernel():
            result = func(*args, **kwargs)
        known = {id(memory(each)) for each in inputs}
        fresh = [each for each in tensors_in(result) if id(memory(each)) not in known]
        for tensor in fresh:
            memory(tensor).side = GPU if on_gpu else HOST if on_host else EITHER
        if on_gpu:
            stream.ops += 1
            self.gpu.operations += 1
            card_of(on_gpu[0]).has_multiplied |= bool(PRODUCTS.fullmatch(name))
            read = tensors_in((args, [each for key, each in kwargs.items() if key not in changed]))
            self.gpu.bytes_moved += bytes_moved(func, read, tensors_in(result))
            for tensor in (*fresh, *written):
                memory(tensor).written = (stream, stream.ops)
            for tensor in fresh:
                card_of(on_gpu[0]).allocate(tensor)
        return result


class PretendGpu:
    """Others hold a quarter of its `memory`, and the first matrix product takes `workspace` bytes more.

    `nccl_needs` are the variables without which NCCL hangs. `log` is what happened, in order.
    With `second`, the settings of another card, this one is cuda:0, and the process may use both.
    """

    current = None  # the one that is installed

    def __init__(self, capability=(8, 0), memory=2**34, nccl_needs=(), wsl=False, workspace=0, second=None):
        self.capability, self.memory, self.nccl_needs, self.wsl = capability, memory, nccl_needs, wsl
        self.memory_fraction = 1.0
        self.log = []
        self.waits = self.operations = self.bytes_moved = 0
        self.allocated = self.peak = 0
        self.workspace, self.has_multiplied = workspace, False
        self.own = torch.device("cuda:0")
        self._default, self._thread = Stream(), threading.local()
        self._nccl = []
        self.second = second and PretendGpu(**second)

    def card(self, device=None):
        """The card that a device stands for. Without one, or without its index, that is the current card."""
        index = getattr(device, "index", device)
        return self.second if self.second and (self.own.index if index is None else index) == 1 else self

    def current_stream(self, device=None):
        return getattr(self._thread, "stream", self._default)

    def wait(self, device=None):
        self.count_wait()
        self.current_stream().finished = self.current_stream().ops

    def count_wait(self):
        self.waits += 1
        self.log.append("wait")

    @property
    def free(self):
        return self.memory * 3 // 4 - self.allocated - self.workspace * self.has_multiplied

    def allocate(self, tensor):
        """Count the tensor's memory until it is freed, or raise as torch does on a full card."""
        held = memory(tensor)
        held.card = self
        in_kernel = getattr(PretendGpu.current._thread, "in_kernel", False)
        if tensor.layout == torch.strided and not hasattr(held, "counted") and not in_kernel:
            held.counted = [0]
            weakref.finalize(held, self._recount, held.counted, 0)
            self._recount(held.counted, held.nbytes())

    def _recount(self, counted, size):
        more = size - counted[0]
        if more > max(0, min(self.free, self.memory_fraction * self.memory - self.allocated)):
            self.log.append("out of memory")
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        counted[0] = size
        self.allocated += more
        self.peak = max(self.peak, self.allocated)

    @contextlib.contextmanager
    def inside_kernel(self):
        """What a stand-in for a kernel makes on its way to the result takes none of the card's memory."""
        before, self._thread.in_kernel = getattr(self._thread, "in_kernel", False), True
        try:
            yield
        finally:
            self._thread.in_kernel = before

    @contextlib.contextmanager
    def installed(self):
        _device_constructors()  # torch caches what `with torch.device(...)` acts on: the real functions
        with contextlib.ExitStack() as stack:
            for owner, replacements in self._replacements():
                stack.enter_context(mock.patch.multiple(owner, **replacements))
            stack.enter_context(mock.patch.dict(os.environ))
            stack.enter_context(mock.patch.object(PretendGpu, "current", self))
            stack.enter_context(pretend_kernels.installed(lambda tensor: card_of(tensor).capability))
            choose_kernel.cache_clear()  # another generation has other kernels
            stack.callback(choose_kernel.cache_clear)
            stack.enter_context(Rules(self))
            yield self

    def _replacements(self):
        fork_rng = torch.random.fork_rng
        group = torch.optim.Optimizer._group_tensors_by_device_and_dtype

        def by_device(lists, with_indices=False):
            return {(lists[0][0].device, key[1]): value for key, value in group(lists, with_indices).items()}

        def resize(held, size):
            if hasattr(held, "counted"):
                held.card._recount(held.counted, size)
            return torch._C.StorageBase.resize_(held, size)

        yield torch.UntypedStorage, {"resize_": resize}
        yield torch, {name: self._factory(getattr(torch, name)) for name in FACTORIES}
        yield torch, {name: on_cpu(getattr(torch, name)) for name in AUTOCAST}
        yield torch.random, {"fork_rng": lambda devices, enabled=True, **_: fork_rng([], enabled)}
        yield torch.optim.Optimizer, {"_group_tensors_by_device_and_dtype": staticmethod(by_device)}
        yield torch.Tensor, self._tensor_methods()
        yield torch.cuda, self._cuda_functions()
        # A CUDA build of torch would hand an RNN's weights to the real cuDNN.
        yield torch.backends.cudnn, {"is_acceptable": lambda tensor: False}
        yield dist, self._collectives()
        yield subprocess, {"run": self._nccl_probe(subprocess.run)}
        yield platform, {"release": lambda: "6.6.87.2-microsoft-standard-WSL2" if self.wsl else "6.8.0"}
        yield F, {"scaled_dot_product_attention": F.scaled_dot_product_attention}  # mpt wraps it

    def _nccl_probe(self, run):
        def pretend(command, **options):
            if "mpt.distributed.probe" not in command:
                return run(command, **options)
            self.log.append("probe")
            if not all(options["env"].get(name) == "1" for name in self.nccl_needs):
                raise subprocess.TimeoutExpired(command, options["timeout"])
            return subprocess.CompletedProcess(command, 0, "", "")

        return pretend

    def _cuda_functions(self):
        @contextlib.contextmanager
        def stream(chosen):
            before, self._thread.stream = self.current_stream(), chosen
            try:
                yield
            finally:
                self._thread.stream = before

        def properties(device):
            major, minor = self.card(device).capability
            return SimpleNamespace(
                name="pretend",
                uuid=device.index,
                major=major,
                minor=minor,
                total_memory=self.card(device).memory,
                multi_processor_count=40,
                memory_clock_rate=7_000_000,
                memory_bus_width=256,
            )

        @contextlib.contextmanager
        def as_current(device):  # also how mpt's own threads take up the GPU
            before, self.own = self.own, device if self.second else self.own
            ruled = any(isinstance(mode, Rules) for mode in _get_current_dispatch_mode_stack())
            try:
                with contextlib.nullcontext() if ruled else Rules(self):
                    yield
            finally:
                self.own = before

        same_state, card = SimpleNamespace(manual_seed=lambda seed: None), self.card

        return {
            "Stream": Stream,
            "Event": Event,
            "stream": stream,
            "current_stream": self.current_stream,
            "synchronize": self.wait,
            "device": as_current,
            "device_count": lambda: 2,
            "get_device_properties": properties,
            "set_device": lambda index: setattr(self, "own", torch.device("cuda", index)),
            "init": lambda: None,
            "manual_seed": lambda seed: self.log.append("RNN dropout state reset"),
            "default_generators": [SimpleNamespace(graphsafe_get_state=lambda: same_state)] * 2,
            "get_device_capability": lambda device: card(device).capability,
            "mem_get_info": lambda device=None: (card(device).free, card(device).memory),
            "memory_reserved": lambda device=None: card(device).allocated,
            "empty_cache": lambda: self.log.append("cache emptied"),
            "reset_peak_memory_stats": lambda device=None: setattr(
                card(device), "peak", card(device).allocated
            ),
            "get_per_process_memory_fraction": lambda device=None: card(device).memory_fraction,
            "set_per_process_memory_fraction": lambda part, device=None: setattr(
                card(device), "memory_fraction", part
            ),
            "memory_stats_as_nested_dict": lambda device: {
                "allocated_bytes": {"all": {"current": card(device).allocated, "peak": card(device).peak}}
            },
        }

    def _tensor_methods(self):
        def to(tensor, *args, copy=False, **kwargs):
            if args and isinstance(args[0], torch.Tensor):
                args = (args[0].device, args[0].dtype)
            device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
            moves = device is not None and (device.type == "cuda") != (side(tensor) == GPU)
            if device is not None and device.type == "cuda":
                moves |= card_of(tensor) is not self.card(device)
                if moves and side(tensor) == GPU and tensor.requires_grad and torch.is_grad_enabled():
                    return TensorBase.to(BetweenCards.apply(tensor, device), dtype or tensor.dtype)
            with self.inside_kernel() if moves else contextlib.nullcontext():  # `_place` counts it
                moved = TensorBase.to(tensor, dtype or tensor.dtype, copy=copy or moves, memory_format=layout)
            if moves:
                self.log.append(
                    Copy(device.type, moved.dtype, moved.numel(), self.current_stream() is not self._default)
                )
            if moves and not (non_blocking and device.type == "cuda"):
                self.wait()
            return self._place(moved, device) if moves else moved

        def device_of(tensor):
            if side(tensor) != GPU:
                return TensorBase.device.__get__(tensor)
            return torch.device("cuda", int(card_of(tensor) is self.second)) if self.second else self.own

        def numpy(tensor):
            assert side(tensor) != GPU, "numpy() of a tensor on the GPU"
            return TensorBase.numpy(tensor)

        def pin_memory(tensor):
            assert side(tensor) != GPU, "pin_memory() of a tensor on the GPU"
            return TensorBase.new_empty_strided(tensor, tensor.shape, tensor.stride()).copy_(tensor)

        return {
            "device": property(device_of),
            "is_cpu": property(lambda tensor: side(tensor) != GPU),
            "is_cuda": property(lambda tensor: side(tensor) == GPU),
            "to": to,
            "cpu": lambda tensor: to(tensor, CPU),
            "tolist": lambda tensor: TensorBase.tolist(to(tensor, CPU)),
            "numpy": numpy,
            "pin_memory": pin_memory,
            "record_stream": lambda tensor, stream: None,
            "__deepcopy__": lambda tensor, memo: tensor.detach().clone(),
        }

    def _collectives(self):
        new_group = dist.new_group

        def make(ranks, *, backend=None, timeout=None, **options):
            group = new_group(ranks, backend="gloo", timeout=timedelta(seconds=60), **options)
            if backend == "nccl":
                assert all(os.environ.get(name) == "1" for name in self.nccl_needs), "NCCL hangs"
                self._nccl.append(group)
                self.log.append("nccl")
            return group

        def checked(collective):
            def run(tensor, *args, group, **options):
                assert side(tensor) == GPU or group not in self._nccl, "NCCL was given a CPU tensor"
                assert self.current_stream().may_use(tensor), (
                    "a collective races with the stream that wrote its input"
                )
                with _disable_current_modes():
                    return collective(tensor, *args, group=group, **options)

            return run

        return {
            "new_group": make,
            "all_reduce": checked(dist.all_reduce),
            "reduce": checked(dist.reduce),
            "broadcast": checked(dist.broadcast),
        }

    def _factory(self, make):
        def placed(*args, device=None, **kwargs):
            if make.__name__ == "as_tensor" and isinstance(args[0], torch.Tensor):
                return make(*args, **kwargs).to(device or args[0].device)
            if device is None and args and isinstance(args[0], torch.Tensor):
                return make(*args, **kwargs)
            if device is None:  # `with torch.device("meta")` may choose
                return self._place(make(*args, **kwargs), CPU)
            device = torch.device(device)
            if device.type == "cuda" and make.__name__ in ("tensor", "as_tensor"):
                self.wait()
            return self._place(make(*args, device=CPU if device.type == "cuda" else device, **kwargs), device)

        return placed

    def _place(self, tensor, device):
        memory(tensor).side = GPU if device.type == "cuda" else HOST
        if device.type == "cuda":
            assert self.second or device.index in (None, self.own.index), (
                f"a tensor for {device} in the worker of {self.own}"
            )
            stream = self.current_stream()
            stream.ops += 1
            memory(tensor).written = (stream, stream.ops)
            self.card(device).allocate(tensor)
        return tensor


@contextlib.contextmanager
def real_gpu():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lambda: sum("synchronizing" in str(each.message) for each in caught)
        finally:
            torch.cuda.set_sync_debug_mode("default")


@contextlib.contextmanager
def pretend_gpu():
    with PretendGpu().installed() as gpu:
        yield lambda: gpu.waits


def train_on_gpu(group, pretend, job, stop_after):
    """For `Pool.call`: the outcome, and how often the host waited for the device from the first sync on."""
    at_syncs = []
    with (
        pretend_gpu() if pretend else real_gpu() as waits,
        # The pool's next run would get a destroyed group's name, and its stale addresses in the store.
        mock.patch.object(dist, "destroy_process_group"),
    ):
        outcome = train_on_rank(group, job, stop_after, lambda: at_syncs.append(waits()))
        return outcome, waits() - next(iter(at_syncs), 0)


def train_and_log(group, job, hardware, environment):
    """For `Pool.call`: the outcome on a `PretendGpu(**hardware)`, and its log, with "sync" for each step."""
    with PretendGpu(**hardware).installed() as gpu, mock.patch.object(dist, "destroy_process_group"):
        os.environ.update(environment)
        return train_on_rank(group, job, None, lambda: gpu.log.append("sync")), gpu.log


def train_on_own_card(group, job, cards):
    """For `Pool.call`: each rank has a `PretendGpu(**cards[rank])`, to which fixed sizes are scaled."""
    with (
        PretendGpu(**cards[group.rank]).installed(),
        mock.patch.object(dist, "destroy_process_group"),
        mock.patch("mpt.memory.devices.CUDA_WORKSPACE_BYTES", 0),
        # A card's proportions, and not those of the CPU that acts it, so that the plan is the same anywhere.
        mock.patch("mpt.memory.startup.measure_speeds", lambda *_: Speeds()),
        mock.patch("mpt.distributed.probe._ELEMENTS", (8, 2**10)),
    ):
        return train_on_rank(group, job)


def serve_on_own_card(cards, pipe, secrets, spec):
    """Stands in for the process of an `InferencePool`'s worker."""
    from mpt.inference.pool import _serve

    with PretendGpu(**cards[torch.device(spec.device).index]).installed():
        _serve(pipe, secrets, spec)


def name_of_a_closed_nccl_group(group):
    """For `Pool.call`: starts NCCL and closes it, as each trial of `mpt bench` does."""
    with pretend_gpu():
        backend = Backend("nccl", start_nccl(group, torch.device("cuda:0"), StandInContext(group.rank)))
        name = backend.handle.group_name
        backend.close()
        return name


def use_lone_group(group):
    lone_group()


def sum_over_nccl_alone(group, pretend):
    """For `Pool.call`: mpt's bucketed sum in an NCCL group of one. Returns the sum and its squared norm."""
    device = torch.device("cuda:0")
    with pretend_gpu() if pretend else contextlib.nullcontext():
        device_for(device).activate(tf32=False)
        backend = Backend("nccl", start_nccl(group, device, StandInContext(0)))
        buckets = cut_buckets([0, 2, 4], [0, 1], elements=2)
        reducer = CollectiveReducer(group, BufferSizes(4, 0, 1), device, backend=backend, buckets=buckets)
        reducer.payload.copy_(torch.arange(4))
        reducer.mark_ready(1)
        squares = reducer.reduce(StepStats(1), with_norm=True).squares
        return reducer.payload.tolist(), squares
