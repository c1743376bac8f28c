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
    # Python may also have set LC_CTYPE. This file has the environment that it was started with.
    entries = pathlib.Path("/proc/self/environ").read_bytes().split(b"\0")
    environment = dict(entry.split(b"=", 1) for entry in entries if entry.find(b"=") > 0)
    program = pathlib.Path(__file__).parent / "userbuffers" / "ub-run"
    os.execve(program, ["ub-run", *sys.argv[1:]], environment)
