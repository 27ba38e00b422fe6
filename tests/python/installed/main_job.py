"""Compiles, loads and runs a model, with the command and from Python, and needs only numpy.

scripts/check-wheel runs it on each way of installing, in a folder with m.pt2 and m.onnx, their
input x.npy, their output y.npy, and other.flam from the ordinary build. Each argument is a module
to import, in order.
"""

import importlib
import subprocess
import sys
from pathlib import Path

for name in sys.argv[1:]:
    importlib.import_module(name)

import flambeau.onnx  # noqa: E402
import numpy  # noqa: E402

x, y = numpy.load("x.npy"), numpy.load("y.npy")


def command(line, status=0):
    done = subprocess.run(["flambeau", *line.split()], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stderr


def error_of(function, argument):
    try:
        function(argument)
    except flambeau.Error as error:
        return type(error)


command("compile m.pt2 -o m.flam")
command("compile m.onnx -o onnx.flam")
for file in "m.flam", "onnx.flam", "other.flam":
    command(f"run {file} --input input=x.npy -o out.safetensors")
    out = numpy.frombuffer(Path("out.safetensors").read_bytes()[-y.nbytes :], y.dtype)
    numpy.testing.assert_allclose(out, y.ravel(), atol=1e-5)
for model in flambeau.load("m.flam"), flambeau.load("other.flam"), flambeau.compile("m.pt2"):
    numpy.testing.assert_allclose(model(x), y, atol=1e-5)
(out,) = flambeau.onnx.InferenceSession("m.onnx").run(None, {"input": x})
numpy.testing.assert_allclose(out, y, atol=1e-5)

# Each error is thrown in one of our libraries and caught in another.
Path("cut.flam").write_bytes(Path("m.flam").read_bytes()[:100])
Path("cut.pt2").write_bytes(Path("m.pt2").read_bytes()[:100])
assert error_of(model, x[:, :2]) is flambeau.InputError
assert error_of(flambeau.load, "cut.flam") is flambeau.FormatError
assert error_of(flambeau.compile, "cut.pt2") is flambeau.FormatError
assert error_of(flambeau.compile, "unsupported.pt2") is flambeau.UnsupportedError
assert "cut.pt2" in command("compile cut.pt2 -o cut.flam", status=1)
