"""What Linux knows of NVIDIA cards, which is there to read even when torch sees none of them."""

import re
from pathlib import Path

_NVIDIA = "0x10de"
_DISPLAY_CLASS = "0x03"


def nvidia_cards(root: Path) -> tuple[str, ...]:
    """The driver's names for the cards or, without a driver, their PCI addresses."""
    names = [
        match[1].strip()
        for path in sorted(root.glob("proc/driver/nvidia/gpus/*/information"))
        if (match := re.search(r"^Model:(.+)$", read_text(path), re.MULTILINE))
    ]
    return tuple(names) or tuple(
        f"an NVIDIA card at PCI {slot.name}"
        for slot in sorted(root.glob("sys/bus/pci/devices/*"))
        if read_text(slot / "vendor") == _NVIDIA and read_text(slot / "class").startswith(_DISPLAY_CLASS)
    )


def nvidia_driver(root: Path) -> str | None:
    match = re.search(r"\b\d{3,}\.\d+(\.\d+)?\b", read_text(root / "proc/driver/nvidia/version"))
    return match[0] if match else None


def read_text(path: Path) -> str:
    """A file of /proc or /sys, or "" where this system has none."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
