"""The cases that the parity block is run on."""

import math

import numpy as np

from mpt.parity.block import Block, Triple

FIXED = "vae-mini"
LARGE_MEAN = "mean-1000"


def standard_cases() -> list[Block]:
    return [fixed_case(), *(random_case(seed) for seed in range(4)), large_mean_case()]


def fixed_case() -> Block:
    """A video VAE's decoder block in miniature, with 128 outputs."""

    def pattern(shape: tuple[int, ...], step: int, modulus: int) -> np.ndarray:
        return (step * np.arange(math.prod(shape)) % modulus - modulus // 2).reshape(shape)

    return Block(
        FIXED,
        input=pattern((1, 2, 2, 2, 2), 13, 71) / 19,
        weight=pattern((2, 2, 3, 3, 3), 17, 53) / 31,
        bias=pattern((2,), 7, 11) * 0.01,
        gamma=1 + pattern((2,), 5, 9) * 0.02,
        beta=pattern((2,), 3, 7) * 0.01,
        padding=(1, 1, 1),
    )


def random_case(seed: int) -> Block:
    """Batch, channels and groups are drawn, and so are size, kernel, stride and padding on each axis."""
    rng = np.random.default_rng(seed)

    def triple(low: int, high: int) -> Triple:
        depth, height, width = rng.integers(low, high, 3, endpoint=True).tolist()
        return depth, height, width

    batch, in_channels, groups = triple(1, 3)
    channels = groups * int(rng.integers(1, 4))
    weight = rng.standard_normal((channels, in_channels, *triple(1, 3)))
    return Block(
        f"random-{seed}",
        input=rng.standard_normal((batch, in_channels, *triple(7, 13))),
        weight=weight / math.sqrt(weight[0].size),
        **_vectors(rng, channels),
        stride=triple(1, 3),
        padding=triple(0, 2),
        groups=groups,
    )


def large_mean_case() -> Block:
    """Mean 1000 and variance 1, on which a variance taken as E[x²] − E[x]² fails.

    The convolution only reverses the channels. That is exact in any precision, so all error is the norm's.
    """
    rng = np.random.default_rng(1000)
    vectors: dict = _vectors(rng, 4) | {"bias": np.zeros(4)}
    return Block(
        LARGE_MEAN,
        input=1000 + rng.standard_normal((2, 4, 9, 15, 17)),
        weight=np.eye(4)[::-1].reshape(4, 4, 1, 1, 1),
        **vectors,
        groups=2,
    )


def large_dispatch_case() -> Block:
    """4.3 million outputs: more workgroups than the 65,535 that one dispatch dimension is sure to hold."""
    rng = np.random.default_rng(65535)
    return Block(
        "large-dispatch",
        input=rng.standard_normal((1, 1, 33, 91, 89)),
        weight=rng.standard_normal((2, 1, 1, 1, 3)),
        **_vectors(rng, 2),
        padding=(0, 0, 1),
    )


def _vectors(rng: np.random.Generator, channels: int) -> dict:
    bias, gamma, beta = 0.2 * rng.standard_normal((3, channels))
    return {"bias": bias, "gamma": 1 + gamma, "beta": beta}
