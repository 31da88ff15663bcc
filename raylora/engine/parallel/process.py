"""Where a rank's process starts. It ties itself to its parent before the slow imports."""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def main(parent: str, *arguments: str) -> None:
    if sys.platform == "linux":  # Elsewhere it ends when it finds its links closed.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() == int(parent):
        from raylora.engine.parallel.follower import follow

        follow(*arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
