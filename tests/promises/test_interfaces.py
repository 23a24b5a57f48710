"""Released commands, flags, config keys and public names keep working. Lines are only added to the list."""

import re
from pathlib import Path

import typer.main

import mpt
from mpt.config.reference import reference
from mpt_cli.main import app

RELEASED = set(Path(__file__).with_name("interfaces.txt").read_text().splitlines())


def offered():
    lines = {f"name {name}" for name in mpt.__all__}
    lines |= {f"key {key}" for key in re.findall(r"^\| `([^`]+)` \|", reference(), re.MULTILINE)}
    for name, command in typer.main.get_command(app).commands.items():
        lines.add(f"command {name}")
        lines |= {
            f"flag {name} {flag}" for each in command.params for flag in each.opts if flag.startswith("-")
        }
    return lines


def test_nothing_released_is_gone():
    assert not RELEASED - offered()


def test_everything_offered_is_on_the_list():
    assert not offered() - RELEASED, "add these to interfaces.txt, if they deserve a promise"


def test_every_public_name_imports():
    assert all(callable(getattr(mpt, name)) for name in mpt.__all__)
