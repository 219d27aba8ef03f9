#!python
"""Starts the wheel's `towline` program, without importing the package or PyTorch."""

import os
import signal
import sys

import _towline_command  # type: ignore[import-not-found]

# Python ignores this signal, and the program would inherit that.
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
os.execv(os.path.join(next(iter(_towline_command.__path__)), "towline"), sys.argv)
