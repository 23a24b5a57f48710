"""The inputs and reference of the parity block: conv3d, GroupNorm with SiLU, and nearest upsampling by 2."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mpt.devices.errors import InvalidValue

Triple = tuple[int, int, int]


@dataclass(frozen=True)
class Block:
    """One case. Triples and the last three axes are (depth, height, width)."""

    name: str
    input: np.ndarray  # (batch, in channels, ...)
    weight: np.ndarray  # (out channels, in channels, ...)
    bias: np.ndarray
    gamma: np.ndarray
    beta: np.ndarray
    stride: Triple = (1, 1, 1)
    padding: Triple = (0, 0, 0)
    groups: int = 1  # of the norm
    eps: float = 1e-5

    def __post_init__(self) -> None:
        if self.input.ndim != 5 or self.weight.ndim != 5 or self.input.shape[1] != self.weight.shape[1]:
            raise InvalidValue(f"conv3d cannot apply weight {self.weight.shape} to input {self.input.shape}")
        channels = len(self.weight)
        if any(vector.shape != (channels,) for vector in (self.bias, self.gamma, self.beta)):
            raise InvalidValue(f"bias, gamma and beta each need {channels} values")
        if self.groups < 1 or channels % self.groups:
            raise InvalidValue(f"{channels} channels do not divide into {self.groups} groups")
        if min(self.stride) < 1 or min(self.padding) < 0 or min(self.convolved_shape) < 1:
            raise InvalidValue(
                f"kernel {self.weight.shape[2:]}, stride {self.stride} and padding {self.padding} "
                f"give no output for input {self.input.shape}"
            )

    @property
    def tensors(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in ("input", "weight", "bias", "gamma", "beta")}

    @property
    def convolved_shape(self) -> tuple[int, ...]:
        axes = zip(self.input.shape[2:], self.weight.shape[2:], self.stride, self.padding, strict=True)
        sizes = [(size + 2 * padding - kernel) // stride + 1 for size, kernel, stride, padding in axes]
        return len(self.input), len(self.weight), *sizes

    def with_tensors(self, change: Callable[[np.ndarray], np.ndarray]) -> "Block":
        tensors: dict = {name: change(tensor) for name, tensor in self.tensors.items()}
        return dataclasses.replace(self, **tensors)


@dataclass(frozen=True)
class Reference:
    output: np.ndarray
    condition: float  # the largest |mean| ÷ standard deviation that the norm met


def reference(block: Block) -> Reference:
    """The block in float64, written from its definition so that it shares no kernel with what it checks."""
    block = block.with_tensors(lambda tensor: tensor.astype(np.float64))
    per_channel = (-1, 1, 1, 1)

    padded = np.pad(block.input, [(0, 0), (0, 0), *((size, size) for size in block.padding)])
    windows = sliding_window_view(padded, block.weight.shape[2:], axis=(2, 3, 4))
    windows = windows[:, :, :: block.stride[0], :: block.stride[1], :: block.stride[2]]
    convolved = np.einsum("ncdhwijk,ocijk->nodhw", windows, block.weight, optimize=True)
    convolved = convolved + block.bias.reshape(per_channel)

    grouped = convolved.reshape(len(convolved), block.groups, -1)
    mean = grouped.mean(axis=2, keepdims=True)
    deviation = np.sqrt(grouped.var(axis=2, keepdims=True) + block.eps)
    normed = ((grouped - mean) / deviation).reshape(convolved.shape)
    normed = normed * block.gamma.reshape(per_channel) + block.beta.reshape(per_channel)
    activated = normed * (1 + np.tanh(normed / 2)) / 2

    output = activated.repeat(2, axis=4).repeat(2, axis=3).repeat(2, axis=2)
    return Reference(output, float((np.abs(mean) / deviation).max()))
