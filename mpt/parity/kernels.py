"""The parity block as WGSL compute shaders. Tensors stay on the device from upload to the one download."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources

import numpy as np
import wgpu

from mpt.devices.errors import DeviceRuntimeError, InvalidValue, OutOfMemory
from mpt.parity.block import Block, Triple

WORKGROUP_SIZE = 64
CHUNK = WORKGROUP_SIZE * 32  # the values that one workgroup of the norm reduces
_MOMENTS_BYTES = 12
_PRELUDES = {"fp32": "alias Real = f32;", "fp16": "enable f16;\nalias Real = f16;"}
_DTYPES = {"fp32": np.float32, "fp16": np.float16}


@dataclass(frozen=True)
class DeviceTensor:
    buffer: wgpu.GPUBuffer
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def shader_source(name: str) -> str:
    return (resources.files("mpt.parity") / "shaders" / f"{name}.wgsl").read_text(encoding="utf-8")


class Kernels:
    """The shaders, built for one device and one storage precision. Arithmetic is always in f32.

    `max_workgroups` lowers the device's limit on one dimension of a dispatch.
    """

    def __init__(self, device: wgpu.GPUDevice, precision: str, max_workgroups: int | None = None) -> None:
        self.dtype = np.dtype(_DTYPES[precision])
        self._device = device
        self._precision = precision
        self._max_workgroups = max_workgroups or device.limits["max-compute-workgroups-per-dimension"]
        self._pipelines: dict[str, wgpu.GPUComputePipeline] = {}

    def run_block(self, block: Block) -> np.ndarray:
        try:
            x, weight, bias, gamma, beta = (self._upload(array) for array in block.tensors.values())
            x = self._conv3d(x, weight, bias, block.stride, block.padding, block.convolved_shape)
            x = self._group_norm_silu(x, gamma, beta, block.groups, block.eps)
            return self._download(self._upsample(x))
        except wgpu.GPUOutOfMemoryError as error:
            raise OutOfMemory(f"wgpu: {error}") from error
        except (wgpu.GPUError, wgpu.GPUPipelineError, RuntimeError) as error:
            raise DeviceRuntimeError(f"wgpu: {error}") from error

    def _conv3d(
        self,
        x: DeviceTensor,
        weight: DeviceTensor,
        bias: DeviceTensor,
        stride: Triple,
        padding: Triple,
        shape: tuple[int, ...],
    ) -> DeviceTensor:
        y = self._empty(shape)
        # A vec3 is aligned to 16 bytes, so a scalar or 4 bytes of padding follows each.
        sizes = (*x.shape[2:], x.shape[1], *shape[2:], shape[1], *weight.shape[2:], y.size)
        parameters = struct.pack("<12I 3I4x 3I4x", *sizes, *stride, *padding)
        self._dispatch("conv3d", parameters, [x.buffer, weight.buffer, bias.buffer, y.buffer], y.size)
        return y

    def _group_norm_silu(
        self, x: DeviceTensor, gamma: DeviceTensor, beta: DeviceTensor, groups: int, eps: float
    ) -> DeviceTensor:
        rows = x.shape[0] * groups  # each (sample, group) is one contiguous row
        row_size = x.size // rows
        chunks = math.ceil(row_size / CHUNK)
        partials, moments = self._buffer(rows * chunks * _MOMENTS_BYTES), self._buffer(rows * _MOMENTS_BYTES)
        y = self._empty(x.shape)

        parameters = struct.pack("<4I", rows, row_size, chunks, CHUNK)
        self._dispatch("chunk_moments", parameters, [x.buffer, partials], rows * chunks * WORKGROUP_SIZE)
        self._dispatch("row_moments", parameters, [partials, moments], rows * WORKGROUP_SIZE)
        parameters = struct.pack("<4If", x.size, row_size, math.prod(x.shape[2:]), x.shape[1], eps)
        buffers = [x.buffer, moments, gamma.buffer, beta.buffer, y.buffer]
        self._dispatch("norm_silu", parameters, buffers, y.size)
        return y

    def _upsample(self, x: DeviceTensor) -> DeviceTensor:
        y = self._empty((*x.shape[:2], *(2 * size for size in x.shape[2:])))
        self._dispatch("upsample", struct.pack("<4I", *x.shape[2:], y.size), [x.buffer, y.buffer], y.size)
        return y

    def _dispatch(
        self, shader: str, parameters: bytes, buffers: Sequence[wgpu.GPUBuffer], threads: int
    ) -> None:
        pipeline = self._pipeline(shader)
        uniform = self._device.create_buffer_with_data(data=parameters, usage=wgpu.BufferUsage.UNIFORM)
        entries = [{"binding": i, "resource": {"buffer": one}} for i, one in enumerate([uniform, *buffers])]
        bindings = self._device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)

        workgroups = math.ceil(threads / WORKGROUP_SIZE)
        height = math.ceil(workgroups / self._max_workgroups)
        encoder = self._device.create_command_encoder()
        compute = encoder.begin_compute_pass()
        compute.set_pipeline(pipeline)
        compute.set_bind_group(0, bindings)
        compute.dispatch_workgroups(math.ceil(workgroups / height), height)
        compute.end()
        self._device.queue.submit([encoder.finish()])

    def _pipeline(self, shader: str) -> wgpu.GPUComputePipeline:
        if shader not in self._pipelines:
            parts = [_PRELUDES[self._precision], f"const WORKGROUP_SIZE = {WORKGROUP_SIZE}u;"]
            parts += [shader_source(name) for name in ("common", shader)]
            module = self._device.create_shader_module(label=shader, code="\n".join(parts))
            self._pipelines[shader] = self._device.create_compute_pipeline(
                layout="auto", compute={"module": module, "entry_point": "main"}
            )
        return self._pipelines[shader]

    def _buffer(self, size: int) -> wgpu.GPUBuffer:
        limit = self._device.limits["max-storage-buffer-binding-size"]
        if size > limit:
            raise InvalidValue(f"a tensor of {size} bytes is over this adapter's limit of {limit}")
        usage = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
        # Bindings and copies come in whole words, which an odd count of f16 values is not.
        return self._device.create_buffer(size=size + -size % 4, usage=usage)

    def _empty(self, shape: tuple[int, ...]) -> DeviceTensor:
        return DeviceTensor(self._buffer(math.prod(shape) * self.dtype.itemsize), shape)

    def _upload(self, array: np.ndarray) -> DeviceTensor:
        tensor = self._empty(array.shape)
        data = array.astype(self.dtype).tobytes().ljust(tensor.buffer.size, b"\0")
        self._device.queue.write_buffer(tensor.buffer, 0, data)
        return tensor

    def _download(self, tensor: DeviceTensor) -> np.ndarray:
        data = self._device.queue.read_buffer(tensor.buffer)
        return np.frombuffer(data, self.dtype, tensor.size).reshape(tensor.shape)
