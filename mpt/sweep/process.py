"""The process of one trial: the launcher of `mpt train --auto-resume`, for a config on standard input.

Its arguments are the run folder and the config's file. It prints how the run ended, and stops after a
checkpoint if the sweep dies.
"""

import os
import signal
import sys
import threading
from pathlib import Path

from pydantic_core import to_json

from mpt.config import Config
from mpt.config.secrets import remember_secrets
from mpt.errors import MptError
from mpt.launch.launcher import train
from mpt.launch.root_cause import failed
from mpt.runs.events import Ended


def main() -> None:
    with open(os.dup(0), "rb", closefd=False) as sweep:
        config = Config.model_validate_json(sweep.readline())
        threading.Thread(target=_stop_when_closed, args=(sweep.fileno(),), daemon=True).start()
    remember_secrets(config)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # workers inherit it
    try:
        ended = train(config, Path(sys.argv[1]), config_file=Path(sys.argv[2]), resume=True).ended
    except MptError as error:
        ended = Ended(status="failed", exit_status=error.exit_status, message=str(error))
    except Exception as error:
        ended = failed(f"The launcher failed: {error!r}")
    sys.stdout.buffer.write(to_json(ended))


def _stop_when_closed(pipe: int) -> None:
    os.read(pipe, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    main()
