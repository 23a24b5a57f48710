"""Turning the exception that ends a worker into its exit report."""

import re
import sysconfig
import time
import traceback
from pathlib import Path

from mpt.errors import InputError, MptError, PeerLost, describe_full_disk
from mpt.worker.job import ExitReport
from mpt.worker.retry import RetryNeeded

_TRANSPORT_ERRORS = ("DistNetworkError", "DistStoreError")
_GLOO_PEER = re.compile(r"gloo.*(closed by peer|reset by peer|broken pipe|connection refused)", re.I | re.S)


def describe_failure(error: BaseException) -> ExitReport:
    now, text = time.time(), _printable(str(error))
    if isinstance(error, RetryNeeded):
        return ExitReport(kind="error", time=now, message=text, retry=error.retry)
    if _is_transport_error(error):
        return ExitReport(kind="peer_lost", time=now, message=text.partition("\n")[0])
    explained = isinstance(error, MptError) and "\n" not in text
    if not explained and (line := describe_full_disk(error)):
        return ExitReport(kind="error", time=now, message=_printable(line))
    if isinstance(error, InputError):
        return ExitReport(kind="bad_input", time=now, message=text)
    if isinstance(error, MptError):
        return ExitReport(kind="error", time=now, message=text)
    summary = f"{type(error).__name__}: {text}" if text else type(error).__name__
    return ExitReport(kind="error", time=now, message=summary, traceback=_printable(_users_traceback(error)))


def _is_transport_error(error: BaseException) -> bool:
    """Whether a peer was lost. Users' own collectives raise torch's errors rather than `PeerLost`."""
    return (
        isinstance(error, PeerLost)
        or type(error).__name__ in _TRANSPORT_ERRORS
        or (isinstance(error, RuntimeError) and _GLOO_PEER.search(str(error)) is not None)
    )


def _users_traceback(error: BaseException) -> str:
    """The traceback from the first line of users' code on; all of it where there is none."""
    libraries = (str(Path(__file__).parents[1]), *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
    prefixes = ("<", *(f"{folder}/" for folder in libraries))
    entry = error.__traceback__
    while entry and entry.tb_frame.f_code.co_filename.startswith(prefixes):
        entry = entry.tb_next
    return "".join(traceback.format_exception(type(error), error, entry or error.__traceback__))


def _printable(text: str) -> str:
    """Escape the lone surrogates of undecodable file names, which JSON cannot hold."""
    return text.encode(errors="backslashreplace").decode()
