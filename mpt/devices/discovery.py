"""Find the devices without importing torch, which takes seconds and would hold a CUDA context."""

import dataclasses
import importlib.util
import os
import platform
import runpy
import subprocess
import sys
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from mpt import cache
from mpt.devices.errors import InitializationFailed
from mpt.devices.inventory import Build, Inventory
from mpt.devices.system import nvidia_cards, nvidia_driver, read_text

PROBE_TIMEOUT_SECONDS = 180
_ROOT = Path("/")
# Each of these changes which card a number means, or which driver library is loaded.
_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "NVIDIA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "SLURM_JOB_GPUS",
    "SLURM_STEP_GPUS",
    "LD_LIBRARY_PATH",
)


def discover(*, refresh: bool = False, root: Path = _ROOT) -> Inventory:
    """This host's inventory. With `refresh`, torch is asked again even if its answer is cached."""
    build = installed_build()
    seen = _ask_torch(build, refresh, root) if build.has_gpu_support else Inventory(build)
    return dataclasses.replace(
        seen,
        cards=nvidia_cards(root),
        driver=nvidia_driver(root),
        visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
    )


def installed_build() -> Build:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise InitializationFailed("torch is not installed in this Python environment")
    version = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    return Build(version["__version__"], cuda=version.get("cuda"), hip=version.get("hip"))


def _ask_torch(build: Build, refresh: bool, root: Path) -> Inventory:
    adapter = TypeAdapter(Inventory)
    key = [
        build,
        sys.prefix,
        platform.node(),
        read_text(root / "proc/sys/kernel/random/boot_id"),
        nvidia_driver(root),
        sorted(path.name for path in root.glob("dev/nvidia[0-9]*")),
        [os.environ.get(name) for name in _VARIABLES],
    ]
    if not refresh:
        try:
            return adapter.validate_python(cache.recall("devices", key))
        except ValidationError:
            pass
    try:
        inventory = adapter.validate_json(_run_probe())
    except ChildProcessError as error:
        inventory = Inventory(build, failure=str(error))
    # A failure may pass, as when another job fills the card, so it is looked at afresh each time.
    settled = not inventory.failure and not any(gpu.failure for gpu in inventory.gpus)
    cache.remember("devices", key, dataclasses.asdict(inventory) if settled else None)
    return inventory


def _run_probe() -> str:
    # -P: a torch.py or an mpt/ in the user's folder must not shadow the real one.
    command = [sys.executable, "-P", "-m", "mpt.devices.probe"]
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=PROBE_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise ChildProcessError(f"the driver gave no answer in {PROBE_TIMEOUT_SECONDS} s") from None
    answers = [line for line in done.stdout.splitlines() if line.startswith('{"build"')]
    if not answers:
        said = done.stderr.strip().splitlines() or [f"the probe ended with status {done.returncode}"]
        raise ChildProcessError(said[-1])
    return answers[-1]
