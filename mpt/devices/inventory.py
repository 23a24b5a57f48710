"""A description of one host's hardware and torch build. Every decision about devices is made from it."""

from dataclasses import dataclass

ComputeCapability = tuple[int, int]


@dataclass(frozen=True)
class Build:
    """The installed torch."""

    version: str
    cuda: str | None = None
    hip: str | None = None
    architectures: tuple[str, ...] = ()  # as torch.cuda.get_arch_list() gives them

    @property
    def has_gpu_support(self) -> bool:
        return bool(self.cuda or self.hip)


@dataclass(frozen=True)
class Gpu:
    """A GPU as torch sees it."""

    index: int
    name: str
    compute_capability: ComputeCapability
    memory_bytes: int
    uuid: str
    failure: str | None = None  # what a trial kernel raised
    amd_chip: str | None = None  # under ROCm, a name such as "gfx90a"

    @property
    def device(self) -> str:
        return f"cuda:{self.index}"


@dataclass(frozen=True)
class Inventory:
    build: Build
    gpus: tuple[Gpu, ...] = ()
    cards: tuple[str, ...] = ()  # NVIDIA cards that the system has, whether or not torch sees them
    driver: str | None = None  # the version of NVIDIA's kernel driver
    visible_devices: str | None = None  # CUDA_VISIBLE_DEVICES, if it is set
    failure: str | None = None  # why CUDA did not start
    other_gpus: tuple[str, ...] = ()  # of other makers, in words

    @property
    def hides_every_gpu(self) -> bool:
        return self.visible_devices is not None and self.visible_devices.strip() in ("", "-1")
