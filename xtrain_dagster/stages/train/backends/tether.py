"""Ends a program when standard input closes, as it does when the worker ends or is killed.

Killing the worker's process group is not enough: torchrun gives each rank a session of its own, and
a container belongs to Docker. Either would keep a card whose lease has ended.
"""

import select
import subprocess
import sys
from contextlib import suppress

import psutil

LOOK_EVERY_SECONDS = 1


def main(pid: int, last_command: list[str]) -> None:
    family: set[psutil.Process] = set()
    with suppress(psutil.Error):
        family.add(psutil.Process(pid))
    program, has_ended = list(family), False
    while not has_ended:
        has_ended = bool(select.select([sys.stdin], [], [], LOOK_EVERY_SECONDS)[0])
        # Once the program is dead its ranks are no longer its children, so they are noted before.
        with suppress(psutil.Error):
            family.update(child for each in program for child in each.children(recursive=True))
    for process in family:
        with suppress(psutil.Error):
            process.kill()
    if last_command:
        subprocess.run(last_command, capture_output=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
