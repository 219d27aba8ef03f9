#!python
"""Starts the wheel's `towline` program, without importing the package or PyTorch."""

import os
import signal
import sys

import _towline_command  # type: ignore[import-not-found]

# Python ignores these signals, and the program would inherit that.
for number in (signal.SIGPIPE, signal.SIGXFSZ):
    signal.signal(number, signal.SIG_DFL)
os.execv(os.path.join(next(iter(_towline_command.__path__)), "towline"), sys.argv)
