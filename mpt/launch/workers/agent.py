"""Run torchrun, and write each failed worker's exit code to a file. A negative code is a signal."""

import json
import sys
from pathlib import Path

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

if __name__ == "__main__":
    try:
        run.main(sys.argv[2:])
    except ChildFailedError as error:
        draft = Path(sys.argv[1]).with_suffix(".tmp")
        draft.write_text(json.dumps({failure.pid: failure.exitcode for failure in error.failures.values()}))
        draft.replace(sys.argv[1])
        raise
