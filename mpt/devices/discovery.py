"""Find the devices without importing torch, which takes seconds and would hold a CUDA context."""

import dataclasses
import importlib.util
import json
import os
import platform
import re
import runpy
import subprocess
import sys
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from mpt import cache
from mpt.devices.errors import InitializationFailed
from mpt.devices.inventory import Build, Inventory
from mpt.devices.system import nvidia_cards, nvidia_driver, other_gpus, read_text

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
        other_gpus=other_gpus(root),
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
        inventory = adapter.validate_json(_run_probe({}))
    except ChildProcessError as error:
        inventory = Inventory(build, failure=str(error))
    # A failure may pass, as when another job fills the card, so it is looked at afresh each time.
    settled = not inventory.failure and not any(gpu.failure for gpu in inventory.gpus)
    cache.remember("devices", key, dataclasses.asdict(inventory) if settled else None)
    return inventory


def _run_probe(crashed: dict[str, str]) -> str:
    """Return the probe's answer. If a card ends or hangs it, it is run again, with that card in `crashed`."""
    # -P: a torch.py or an mpt/ in the user's folder must not shadow the real one.
    command = [sys.executable, "-P", "-m", "mpt.devices.probe", json.dumps(crashed)]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=PROBE_TIMEOUT_SECONDS
        )
        output, said = done.stdout, done.stderr.decode(errors="replace").strip().splitlines()
        failure = said[-1] if said else f"the probe ended with status {done.returncode}"
    except subprocess.TimeoutExpired as error:
        output, failure = error.stdout or b"", f"the driver gave no answer in {PROBE_TIMEOUT_SECONDS} s"
    text = output.decode(errors="replace")
    if answers := re.findall(r'^\{"build".*', text, re.MULTILINE):
        return answers[-1]
    if tried := re.findall(r"^trying cuda:(\d+)$", text, re.MULTILINE):
        return _run_probe(crashed | {tried[-1]: failure})
    raise ChildProcessError(failure)
