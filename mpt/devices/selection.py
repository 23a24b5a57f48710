"""From what the config asks for to one device for each worker."""

import re
from collections.abc import Sequence

from mpt.devices.errors import InitializationFailed, InvalidDevice, InvalidValue
from mpt.devices.inventory import Inventory
from mpt.devices.kinds import KINDS, is_host
from mpt.devices.support import why_no_gpus, why_unusable

_WHAT_NOW = 'Use "cpu", or `workers: auto`; `mpt devices` lists what is here.'


def select_devices(requested: str | int | Sequence[str], inventory: Inventory) -> tuple[list[str], list[str]]:
    """The device of each worker, and warnings.

    "auto" gives every usable GPU, else the CPU. A count gives that many usable GPUs or, where there is
    none, that many CPU workers. A device that is named is used or refused, never replaced.
    """
    if not isinstance(requested, str | int):
        if not requested:
            raise InvalidValue("the list of workers is empty")
        return [require_device(name, inventory) for name in requested], []
    if requested != "auto" and (isinstance(requested, str) or requested < 1):
        raise InvalidValue(f'workers must be "auto", a count of 1 or more, or a list, not {requested!r}')

    usable, warnings = _usable_gpus(inventory)
    if isinstance(requested, str):
        return usable or ["cpu"], warnings
    if not usable:
        return ["cpu"] * requested, warnings
    if requested > len(usable):
        raise InvalidDevice(
            f"{requested} workers need {requested} GPUs, and the usable ones are {', '.join(usable)}. "
            "To share a GPU or to add the CPU, list each worker with its device. `mpt devices` says more."
        )
    return usable[:requested], warnings


def require_device(name: str, inventory: Inventory) -> str:
    """The canonical name of a usable device, or a typed error that says why there is none."""
    match = re.fullmatch(r"([a-z]+)(?::([0-9]{1,4}))?", name.strip().lower())
    if not match or match[1] not in KINDS or (is_host(match[1]) and int(match[2] or 0)):
        forms = " or ".join(f'"{each}"' if is_host(each) else f'"{each}:N"' for each in KINDS)
        raise InvalidValue(f"{name!r} is not a device that mpt trains on; write {forms}")
    device = match[1] if is_host(match[1]) else f"{match[1]}:{int(match[2] or 0)}"
    if match[1] != "cuda":  # the inventory lists only those. Any other's worker says if it is absent
        return device
    if not inventory.gpus:
        kind = InitializationFailed if inventory.failure else InvalidDevice
        raise kind(f"{device} was asked for, but {why_no_gpus(inventory)}. {_WHAT_NOW}")
    gpu = next((gpu for gpu in inventory.gpus if gpu.device == device), None)
    if gpu is None:
        seen = ", ".join(f"{gpu.device} ({gpu.name})" for gpu in inventory.gpus)
        if inventory.visible_devices is not None:
            seen += f", numbered from 0 within CUDA_VISIBLE_DEVICES={inventory.visible_devices!r}"
        raise InvalidDevice(f"{device} was asked for, but torch sees only {seen}. {_WHAT_NOW}")
    if reason := why_unusable(gpu, inventory.build):
        raise InvalidDevice(f"{device} ({gpu.name}) was asked for, but {reason}. {_WHAT_NOW}")
    return device


def _usable_gpus(inventory: Inventory) -> tuple[list[str], list[str]]:
    usable, warnings = [], []
    for gpu in inventory.gpus:
        if reason := why_unusable(gpu, inventory.build):
            warnings.append(f"Skipping {gpu.device} ({gpu.name}): {reason}")
        else:
            usable.append(gpu.device)
    # Hiding the GPUs is a choice; any other way of losing them is probably a surprise.
    expected = inventory.cards or inventory.other_gpus or inventory.failure
    if expected and not inventory.gpus and not inventory.hides_every_gpu:
        warnings.append(f"Using the CPU: {why_no_gpus(inventory)}")
    return usable, warnings
