#!python
"""The `flambeau` command of a wheel. It hands the process to the program in the package."""

import importlib.util
import os
import signal
import sys

# `pip install --target` puts the package beside this file's folder, and Python need not see it.
packages = [os.path.join(os.path.dirname(os.path.realpath(__file__)), "..", "flambeau")]
if found := importlib.util.find_spec("flambeau"):  # Importing it would load numpy.
    packages += found.submodule_search_locations or []

# Python ignores these, and the program would inherit that.
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
for package in packages:
    if os.path.isfile(program := os.path.join(package, "bin", "flambeau")):
        os.execv(program, sys.argv)
sys.exit(f"flambeau: {sys.executable} does not find the package; install it again")
