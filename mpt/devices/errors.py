"""The typed errors of devices. Those that the user can fix before training are also `InputError`s."""

from mpt.errors import InputError, MptError


class DeviceError(MptError):
    """The base of every error about a device."""


class DeviceRuntimeError(DeviceError):
    """A device that had started failed while it worked."""

    def __str__(self) -> str:
        return f"device runtime error: {super().__str__()}"


class OutOfMemory(DeviceError):
    """The work does not fit in the device's memory."""

    def __str__(self) -> str:
        return f"out of memory: {super().__str__()}"


class InitializationFailed(DeviceError, InputError):
    """The device may be there, but its driver or runtime did not start."""

    def __str__(self) -> str:
        return f"device initialisation failed: {super().__str__()}"


class InvalidDevice(DeviceError, InputError):
    """A device that was asked for by name is absent or unusable."""

    def __str__(self) -> str:
        return f"invalid device: {super().__str__()}"


class InvalidValue(DeviceError, InputError):
    """A name, count or shape that no device could accept."""

    def __str__(self) -> str:
        return f"invalid value: {super().__str__()}"
