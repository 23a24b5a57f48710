"""`mpt chat`."""

import contextlib
import io
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from mpt_cli.commands import model_options as options

# A model may write anything, and a terminal obeys these.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def chat(
    run: options.Run,
    overrides: options.Overrides = None,
    system: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="A system prompt for the conversation.", show_default=False),
    ] = None,
    image: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            exists=True,
            dir_okay=False,
            show_default=False,
            help="A picture for the first turn of a vision-language model. Repeat it for several.",
        ),
    ] = None,
    checkpoint: options.Checkpoint = None,
    ema: options.Ema = False,
    max_new_tokens: options.MaxNewTokens = 256,
    temperature: options.Temperature = 0.0,
    top_p: options.TopP = 1.0,
    seed: options.Seed = 0,
    precision: options.Precision = options.PrecisionChoice.auto,
) -> None:
    """Chat with a language model that you have trained.

    With piped input, each line is one user message.
    """
    from mpt.errors import InputError
    from mpt.inference.request import ModelRequest, say

    options.refuse_idle_top_p(temperature, top_p)
    here = Path.cwd()
    request = ModelRequest.of_run(run, overrides or [], checkpoint, ema)

    from mpt.inference.chat import ChatSession
    from mpt.inference.loading import load_model
    from mpt.tasks.prediction import Sampling

    with contextlib.redirect_stdout(sys.stderr):
        loaded = load_model(request, request.workers(precision))
    session = ChatSession(loaded, Sampling(max_new_tokens, temperature, top_p, _show), system, seed)
    for picture in image or ():
        session.attach(here / picture)
    if not session.has_history:
        say("This model was not trained on conversations, so it takes each line as a prompt of its own.")
    typing = sys.stdin.isatty()
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding=None if typing else "utf-8-sig", errors="replace")
    if typing:
        say("/clear forgets the conversation. Ctrl-C stops an answer, and Ctrl-D or /exit leaves.")
    if typing and session.takes_pictures:
        say("/image FILE adds a picture to your next turn.")
    for line in _typed_lines() if typing else (line.rstrip("\r\n") for line in sys.stdin):
        if typing and line.strip() == "/clear":
            session.reset()
        elif session.takes_pictures and line.startswith("/image "):
            try:
                session.attach(here / Path(line.removeprefix("/image ").strip(" '\"")).expanduser())
            except InputError as error:
                if not typing:
                    raise
                say(f"({error})")
        elif line.strip():
            try:
                remark = session.reply(line)
            except KeyboardInterrupt:
                if not typing:
                    raise
                remark = "Stopped. That turn is forgotten."
            print(flush=True)
            if remark:
                say(f"({remark})")


def _show(text: str) -> None:
    print(CONTROL_CHARACTERS.sub("\ufffd", text) if sys.stdout.isatty() else text, end="", flush=True)


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives input() line editing and a history)
    with contextlib.suppress(EOFError):
        while (line := input("\n> ")).strip() != "/exit":
            yield line
