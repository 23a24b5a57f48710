"""Run torchrun, and write each failed worker's exit code to a file. A negative code is a signal.

The arguments are that file, the descriptor of the store's socket or nothing, and then torchrun's own.
"""

import gc
import json
import socket
import sys
import types
from pathlib import Path
from typing import Any

_UNUSED = "torch._meta_registrations"  # the shapes of all operators, and this process computes nothing


def main(exit_codes: str, listener: str, *arguments: str) -> None:
    # The workers wait for these imports, which make little garbage.
    gc.disable()
    sys.modules[_UNUSED] = types.ModuleType(_UNUSED)
    from torch.distributed import TCPStore, run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.elastic.rendezvous import rendezvous_handler_registry

    gc.freeze()
    gc.enable()
    rendezvous_handler_registry.register("one-host", _one_host_rendezvous)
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


def _one_host_rendezvous(parameters: Any) -> Any:
    """Return a rendezvous with nobody. torch's static one opens a port, and its dynamic one sleeps first."""
    from torch.distributed import HashStore
    from torch.distributed.elastic.rendezvous import RendezvousInfo, RendezvousStoreInfo
    from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

    class OneHost(StaticTCPRendezvous):
        use_agent_store = False

        def get_backend(self) -> str:
            return parameters.backend

        def next_rendezvous(self) -> RendezvousInfo:
            store = HashStore()
            return RendezvousInfo(store, 0, 1, RendezvousStoreInfo.build(0, store, self.master_addr))

    return OneHost("127.0.0.1", 0, rank=0, world_size=1, run_id=parameters.run_id, timeout=60)


if __name__ == "__main__":
    main(*sys.argv[1:])
