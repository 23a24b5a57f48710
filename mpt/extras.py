"""Importing a package that only one of mpt's extras installs."""

import importlib
import importlib.util
import shlex
import sys
from types import ModuleType

from mpt.errors import InputError

# What each extra of pyproject.toml installs. mpt is on no index, so `pip install mpt-train[hf]` would fail.
EXTRAS = {
    "hf": ("transformers>=5.27", "peft>=0.22", "datasets>=4", "pyarrow>=21", "pillow>=10.1"),
    "gguf": ("sentencepiece>=0.2",),
    "xlsx": ("openpyxl>=3.1", "defusedxml>=0.7"),
    "wgpu": ("wgpu>=0.33",),
    "tensorboard": ("tensorboard>=2.18",),
    "bitsandbytes": ("bitsandbytes>=0.50",),
    "wandb": ("wandb>=0.20",),
    "mlflow": ("mlflow-skinny>=3",),
    "bench": ("accelerate>=1", "lightning>=2.5", "trl>=1"),
}


def install_command(extra: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", "install", *EXTRAS[extra]])


def require(module: str, extra: str, needed_by: str) -> ModuleType:
    """Import `module`, or say which command installs the extra that has it."""
    if importlib.util.find_spec(module.partition(".")[0]) is None:
        command = install_command(extra)
        raise InputError(f"{needed_by} needs {module}, which comes with mpt's {extra} extra. Run: {command}")
    return importlib.import_module(module)
