"""`mpt devices`."""

import dataclasses
import json
from typing import Annotated

import typer


def devices(as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False) -> None:
    """List this machine's devices, their precisions and speeds, and why any cannot be used."""
    from mpt.devices.discovery import discover
    from mpt.devices.survey import survey
    from mpt_cli.views.devices import print_survey

    found = survey(discover(refresh=True))
    if as_json:
        print(json.dumps(dataclasses.asdict(found), indent=2))
    else:
        print_survey(found)
