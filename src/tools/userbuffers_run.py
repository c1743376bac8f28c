"""The wheel's `ub-run` command.

It becomes the program of that name in the package's folder. It is no part of the package, whose
import would load PyTorch.
"""

import os
import pathlib
import signal
import sys


def main() -> None:
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(pathlib.Path(__file__).parent / "userbuffers" / "ub-run", ["ub-run", *sys.argv[1:]])
