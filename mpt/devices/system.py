"""What the system knows of its GPUs, which is there to read even when torch sees none of them."""

import platform
import re
from pathlib import Path

_NVIDIA, _AMD, _INTEL = "0x10de", "0x1002", "0x8086"
_DISPLAY_CLASS = "0x03"


def nvidia_cards(root: Path) -> tuple[str, ...]:
    """The driver's names for the cards or, without a driver, their PCI addresses."""
    names = [
        match[1].strip()
        for path in sorted(root.glob("proc/driver/nvidia/gpus/*/information"))
        if (match := re.search(r"^Model:(.+)$", read_text(path), re.MULTILINE))
    ]
    return tuple(names) or tuple(f"an NVIDIA card at PCI {slot}" for slot in _display_slots(root, _NVIDIA))


def other_gpus(root: Path) -> tuple[str, ...]:
    """Return, in words, the GPUs that are not NVIDIA's and that a user may expect to train on."""
    found = {
        "Apple's GPU": (platform.system(), platform.machine()) == ("Darwin", "arm64"),
        "an AMD GPU": bool(_display_slots(root, _AMD)),
        # That slot holds the graphics that are built into nearly every Intel CPU.
        "an Intel GPU": any(not slot.endswith("00:02.0") for slot in _display_slots(root, _INTEL)),
    }
    return tuple(name for name, is_there in found.items() if is_there)


def _display_slots(root: Path, vendor: str) -> list[str]:
    return [
        slot.name
        for slot in sorted(root.glob("sys/bus/pci/devices/*"))
        if read_text(slot / "vendor") == vendor and read_text(slot / "class").startswith(_DISPLAY_CLASS)
    ]


def nvidia_driver(root: Path) -> str | None:
    match = re.search(r"\b\d{3,}\.\d+(\.\d+)?\b", read_text(root / "proc/driver/nvidia/version"))
    return match[0] if match else None


def read_text(path: Path) -> str:
    """A file of /proc or /sys, or "" where this system has none."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
