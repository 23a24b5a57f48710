"""Credentials and escape codes, through the real commands."""

import io

import pytest
from rich.text import Text

from mpt.printing import PrintableStream
from mpt_cli.views.terminal import make_console
from tests.support.cli import run_mpt
from tests.support.project import assert_plain_loops_weights

IN_FILE, TYPED = "kept-in-the-file-77", "typed'on the line 88"
CODES = "\x1b[2J\x1b]0;title\x07\x9b2J\rb"
GUARDED = f"""
def guarded(api_key, password=None):
    assert api_key == {IN_FILE!r}
    print("logging in with", api_key, password, {CODES!r}, "done")
    return net()
"""


def test_no_credential_reaches_the_run_or_the_terminal_and_a_resume_finds_the_files_own(project):
    file, code = project.folder / "train.yaml", project.folder / "job.py"
    file.write_text(file.read_text().replace('"job.py:net"', f"job.py:guarded, args: {{api_key: {IN_FILE}}}"))
    code.write_text(code.read_text() + GUARDED)
    first = project.train("train.epochs=1", f"model.args.password={TYPED}").output
    second = project.resume("train.epochs=3").output
    assert "without the credentials in model.args.password" in second
    assert_plain_loops_weights(project.weights())
    assert "logging in with *** ***" in (project.run / "logs/rank0.log").read_text()
    stored = b"".join(filter(None, project.contents().values())).decode(errors="replace")
    assert not any(part in first + second + stored for part in (IN_FILE, "the line 88"))
    assert not set("\x1b\x07\x9b") & set(first + second)


@pytest.mark.parametrize("command", [("inspect-run",), ("devices",)])
def test_an_argument_that_is_refused_is_shown_as_text_and_without_its_credential(command):
    output = run_mpt(*command, f"a{CODES}", "token=abcdef123456", status=2).output
    assert "1b[2J" in output and "abcdef" not in output and not set("\x1b\x07\x9b") & set(output)


def test_the_console_and_the_streams_pass_progress_bars_and_no_escape_code(capsys):
    make_console().print(Text(CODES), CODES)
    stream = PrintableStream(file := io.StringIO())
    stream.write("\r50%")
    stream.write(f"a{CODES}\r\n")
    assert file.getvalue() == "\r50%a\\u001b[2J\\u001b]0;title\\u0007\\u009b2J\\u000db\r\n"
    assert not set("\x1b\x07\x9b\r") & set(capsys.readouterr().out)
