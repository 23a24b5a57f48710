"""Giving a forked process its own position in each file that it inherits. Linux only.

A fork shares the position with its parent, so a data set that seeks and then reads gets another's bytes.
"""

import contextlib
import fcntl
import os
import stat
from dataclasses import dataclass

_KEPT_FLAGS = os.O_RDWR | os.O_APPEND


@dataclass(frozen=True)
class OpenFile:
    descriptor: int
    position: int
    flags: int

    def reopen(self) -> None:
        """Open the same file again under the same descriptor, where Python's file objects will find it."""
        with contextlib.suppress(OSError):  # closed since
            own = os.open(f"/proc/self/fd/{self.descriptor}", self.flags & _KEPT_FLAGS)
            os.lseek(own, self.position, os.SEEK_SET)
            os.dup2(own, self.descriptor, inheritable=os.get_inheritable(self.descriptor))
            os.close(own)


def files_being_read() -> list[OpenFile]:
    """Call it before the fork, since the parent may move on before the child has started."""
    found = []
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            descriptor = int(name)
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            # Output must go on at the shared position. A temporary file counts, though it has no name.
            if descriptor > 2 and stat.S_ISREG(os.fstat(descriptor).st_mode) and not flags & os.O_WRONLY:
                found.append(OpenFile(descriptor, os.lseek(descriptor, 0, os.SEEK_CUR), flags))
    return found
