"""A write that finds no room is one line, whichever command and library made it."""

import errno
import sys

import pytest

from mpt.errors import InputError
from mpt.worker.exit_report import describe_failure
from tests.support import sandbox
from tests.support.cli import MPT, Command, run_mpt


def with_file_limit(size):
    """The `mpt` command, with no room for a file above `size` bytes."""
    limit = f"import os, resource, sys; resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}))"
    return (sys.executable, "-c", f"{limit}; os.execv(sys.argv[1], sys.argv[1:])", MPT)


def one_line(*arguments, status=1, **options):
    with Command(*arguments, **options) as command:
        (line,) = command.wait(status).stderr.splitlines()
    return line


@pytest.mark.parametrize("arguments", [["schema"], ["inspect-run", "run"], ["inspect-run", "run", "--csv"]])
def test_a_full_standard_output(scripted, tmp_path, arguments):
    scripted.start().train(10).end()
    with open("/dev/full", "wb") as full:
        assert "the disk is full" in one_line(*arguments, cwd=tmp_path, stdout=full)


def test_init_leaves_nothing_that_blocks_the_retry(tmp_path):
    assert "cannot write" in one_line("init", cwd=tmp_path, program=with_file_limit(400), status=2)
    assert not list(tmp_path.iterdir())


@pytest.mark.long
def test_an_export_that_fails_half_way_is_absent_and_can_be_retried(pool, tmp_path):
    arguments = ("export", sandbox.lora_run(pool, tmp_path), "merged", "--merge")
    before = set(tmp_path.iterdir())
    assert "cannot write merged" in one_line(*arguments, cwd=tmp_path, program=with_file_limit(10_000))
    assert set(tmp_path.iterdir()) == before
    run_mpt(*arguments, cwd=tmp_path)
    assert {"config.json", "model.safetensors", "tokenizer.json"} <= {
        p.name for p in tmp_path.glob("merged/*")
    }


def caused_by(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENOSPC, "No space left on device", "previews/a.png"),
        Exception("Error while serializing: I/O error: No space left on device (os error 28)"),
        caused_by(RuntimeError("unexpected pos 64 vs 0"), OSError(errno.EDQUOT, "quota")),
        caused_by(InputError("data.train: calling failed\n  File ..."), OSError(errno.ENOSPC, "full")),
    ],
)
def test_a_worker_reports_it_without_a_traceback(error):
    report = describe_failure(error)
    assert "the disk is full" in report.message and "\n" not in report.message
    assert report.traceback is None
