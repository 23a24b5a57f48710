"""Errors that are shown to the user as a message, without mpt's traceback."""


class MptError(Exception):
    """Something failed. The message says what, where, and what to do."""

    exit_status = 1


class InputError(MptError):
    """Bad usage, config or data, found before training."""

    exit_status = 2


class PeerLost(MptError):
    """A collective failed because another worker is gone. The cause is that worker's, not this one's."""
