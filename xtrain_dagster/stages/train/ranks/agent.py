"""torchrun. Where all ranks are on this machine, its unauthenticated store stays on loopback."""

import os
import socket
import sys

from torch.distributed import TCPStore, run  # type: ignore[attr-defined]

from xtrain_dagster.stages.train.ranks.torchrun import LOOPBACK


def loopback_store(port: int) -> TCPStore:
    """torchrun would listen on every address, but shares a store that its process already has."""
    server = socket.create_server((LOOPBACK, port))
    return TCPStore(
        LOOPBACK,
        server.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=server.detach(),
    )


def main(node: int, address: str, port: int, arguments: list[str]) -> None:
    store = loopback_store(port) if node == 0 and address == LOOPBACK else None
    place = {
        "node-rank": node,
        "master-addr": address,
        "master-port": store.port if store else port,
    }
    run.main([*(f"--{name}={value}" for name, value in place.items()), *arguments])


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], int(sys.argv[3]), sys.argv[4:])
    os._exit(0)  # Unloading torch takes seconds, and there is nothing to save.
