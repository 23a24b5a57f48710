"""Work for an inference pool, in a module that its processes can import."""

import os
import signal

from mpt.errors import InputError
from mpt.inference.pool import LeftOut
from tests.support.cli import wait_until


def name_of(spec):
    return spec.device


def name_if_roomy(spec):
    if spec is None:
        return "together"
    if spec.memory_bytes:
        raise LeftOut("it is small")
    return spec.device


def state_of(state, _):
    return state


def hold_first(worker, item):
    """The first of ten items ends only once the last has been done."""
    number, flag = item
    if number == 0:
        wait_until(flag.exists)
    if number == 9:
        flag.touch()
    return number, worker


def fail(_, how):
    if how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "input":
        raise InputError("bad record")
    return 1 / 0
