"""The program of a rank that another started: `python -m nybble.devices.worker RANK JSON`."""

import json
import os
import signal
import sys
from shutil import rmtree


def main(rank: int, path: str, folder: str, leader: int, setup: dict[str, object]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends Ctrl-C to all, and it is for the leader

    from nybble.devices import launch, ranks
    from nybble.devices.group import Lost
    from nybble.devices.options import Setup

    options = Setup(**setup)  # type: ignore[arg-type]
    seat = launch.local_seat(rank, options.tensor_parallel, folder, lambda: None if os.getppid() == leader else 0)
    try:
        ranks.follow(path, options, seat)
    except Exception as error:
        if os.getppid() != leader or (isinstance(error, Lost) and error.rank == 0):  # or the leader tells of it
            print(f"nybble: {error}", file=sys.stderr, flush=True)
            rmtree(folder, ignore_errors=True)
        os._exit(1)
    except SystemExit:
        os._exit(0)  # nothing is left to save, and the leader is waiting


if __name__ == "__main__":
    main(int(sys.argv[1]), **json.loads(sys.argv[2]))
