"""Run torchrun, and write each failed worker's exit code to a file. A negative code is a signal.

The arguments are that file, the descriptor of the store's socket or nothing, and then torchrun's own.
"""

import gc
import json
import socket
import sys
from pathlib import Path


def main(exit_codes: str, listener: str, *arguments: str) -> None:
    gc.disable()  # the workers wait for these imports, which make little garbage
    from torch.distributed import TCPStore, run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    gc.freeze()
    gc.enable()
    if listener:
        # torchrun's store would listen on every interface. It shares a server that is already on its port.
        server = socket.socket(fileno=int(listener))
        host, port = server.getsockname()[:2]
        _store = TCPStore(host, port, is_master=True, multi_tenant=True, master_listen_fd=server.detach())
    try:
        run.main(list(arguments))
    except ChildFailedError as error:
        draft = Path(exit_codes).with_suffix(".tmp")
        draft.write_text(json.dumps({failure.pid: failure.exitcode for failure in error.failures.values()}))
        draft.replace(exit_codes)
        raise


if __name__ == "__main__":
    main(*sys.argv[1:])
