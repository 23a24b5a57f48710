"""The three global generators that users' data code draws from: torch's, Python's and NumPy's."""

import contextlib
import hashlib
import random
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch


def seed_from(*key: int | str) -> None:
    """Seed each generator from a hash of `key`, in a few microseconds."""
    digest = hashlib.blake2b(repr(key).encode(), digest_size=12).digest()
    for_torch, for_python, for_numpy = struct.unpack("<3I", digest)
    # torch.manual_seed visits every accelerator backend, which costs more than most samples do.
    torch.default_generator.manual_seed(for_torch)
    random.seed(for_python)
    np.random.seed(for_numpy)


def seed_like_a_script(seed: int) -> None:
    """What a plain training script does first, so that its constructors draw the same numbers here."""
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


class RandomState(NamedTuple):
    of_torch: torch.Tensor
    of_python: tuple[Any, ...]
    of_numpy: Any

    @classmethod
    def capture(cls) -> "RandomState":
        return cls(torch.get_rng_state(), random.getstate(), np.random.get_state())

    def restore(self) -> None:
        torch.set_rng_state(self.of_torch)
        random.setstate(self.of_python)
        np.random.set_state(self.of_numpy)

    def is_current(self) -> bool:
        """Whether nothing has been drawn since the capture."""
        now = RandomState.capture()
        return (
            torch.equal(self.of_torch, now.of_torch)
            and self.of_python == now.of_python
            and self.of_numpy[2:] == now.of_numpy[2:]
            and np.array_equal(self.of_numpy[1], now.of_numpy[1])
        )


@contextlib.contextmanager
def borrowed_generators() -> Iterator[None]:
    """Whatever is seeded or drawn inside leaves the model's own random numbers as they were."""
    state = RandomState.capture()
    try:
        yield
    finally:
        state.restore()
