"""A checkpoint's `manifest.json`: its format, its score, and the checksum of every file."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from mpt.errors import InputError

FORMAT = 1
MANIFEST = "manifest.json"
STATE = "state.json"

Mode = Literal["min", "max"]


class Damaged(InputError):
    """A checkpoint is not as it was written."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{path.name} is damaged: {reason}")


class NewerFormat(InputError):
    """A later release wrote this checkpoint."""


@dataclass(frozen=True)
class Manifest:
    step: int
    score: float | None
    metric: str | None
    mode: Mode
    files: dict[str, dict[str, Any]]  # the `bytes` and `sha256` of each

    def encode(self) -> bytes:
        fields = {"format": FORMAT, **dataclasses.asdict(self)}
        return json.dumps({**fields, "sha256": _checksum(fields)}, indent=1).encode() + b"\n"


def read_manifest(path: Path) -> Manifest:
    """The manifest of the checkpoint in `path`, checked against its own checksum."""
    try:
        fields = json.loads((path / MANIFEST).read_bytes())
    except OSError as error:
        raise Damaged(path, f"cannot read {MANIFEST} ({error.strerror})") from None
    except ValueError:
        raise Damaged(path, f"{MANIFEST} is not whole") from None
    if not isinstance(fields, dict) or not isinstance(fields.get("format"), int):
        raise Damaged(path, f"{MANIFEST} names no format")
    if fields["format"] > FORMAT:
        raise NewerFormat(
            f"{path} has checkpoint format {fields['format']}, and this release of mpt reads up to format "
            f"{FORMAT}; upgrade mpt-train"
        )
    if fields.pop("sha256", None) != _checksum(fields):
        raise Damaged(path, f"{MANIFEST} does not match its checksum")
    return Manifest(**{field.name: fields[field.name] for field in dataclasses.fields(Manifest)})


def verify(path: Path) -> Manifest:
    """Read every byte of a checkpoint, and raise Damaged unless all are as written."""
    manifest = read_manifest(path)
    for name, expected in manifest.files.items():
        try:
            if (size := (path / name).stat().st_size) != expected["bytes"]:
                raise Damaged(path, f"{name} has {size:,} bytes, not {expected['bytes']:,}")
            if file_checksum(path / name) != expected["sha256"]:
                raise Damaged(path, f"{name} does not match its checksum")
        except OSError as error:
            raise Damaged(path, f"cannot read {name} ({error.strerror})") from None
    return manifest


def _checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def file_checksum(path: Path, head: bytes = b"") -> str:
    """Return a file's SHA-256, with `head` in place of its first bytes."""
    # Large reads, as each one ends by taking the GIL back from the training thread.
    digest, buffer = hashlib.sha256(head), memoryview(bytearray(4 * 2**20))
    with path.open("rb", buffering=0) as file:
        file.seek(len(head))
        while size := file.readinto(buffer):
            digest.update(buffer[:size])
    return digest.hexdigest()
