#!python
"""The `flambeau` command of a wheel. It execs the native program in the package."""

import importlib.util
import os
import signal
import sys

# `pip install --target` puts the package beside this file's folder, perhaps outside `sys.path`.
packages = [os.path.join(os.path.dirname(os.path.realpath(__file__)), "..", "flambeau")]
if found := importlib.util.find_spec("flambeau"):  # Importing it would load numpy.
    packages += found.submodule_search_locations or []

# Python ignores these signals, and the program would inherit that.
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
for package in packages:
    if os.path.isfile(program := os.path.join(package, "bin", "flambeau")):
        os.environ.setdefault("FLAMBEAU_PYTHON", sys.executable)  # For language models.
        os.execv(program, sys.argv)
sys.exit(f"flambeau: {sys.executable} does not find the package; install it again")
