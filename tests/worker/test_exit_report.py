import pytest

from mpt.errors import InputError, PeerLost
from mpt.worker.exit_report import describe_failure
from mpt.worker.job import ExitReport


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (PeerLost("gone"), "peer_lost"),
        (RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer"), "peer_lost"),
        (ConnectionResetError("Connection reset by peer"), "error"),
        (SystemExit(0), "error"),
        (InputError("no file \udcff"), "bad_input"),
    ],
)
def test_failures_are_told_apart(error, kind):
    assert ExitReport.model_validate_json(describe_failure(error).model_dump_json()).kind == kind
