"""Stands in for a native session, by running the cross-built runtime under qemu.

The protocol is of int64s. A call is a count and so many tensors; a tensor is its DLPack code and
bits, its rank and sizes, its strides if it is an input, and its counted bytes. The answer is a
status, and then a counted message, or else the outputs and each input's counted bytes.
"""

import struct
import subprocess
import tempfile
import weakref
from pathlib import Path

import flambeau
import torch

SERVER = Path(__file__).parents[3] / "build/aarch64/tests/programs/serve"
CODES = {
    **dict.fromkeys([torch.int8, torch.int16, torch.int32, torch.int64], 0),
    **dict.fromkeys([torch.float16, torch.float32, torch.float64], 2),
    **{torch.uint8: 1, torch.bfloat16: 4, torch.complex64: 5, torch.bool: 6},
}
DTYPES = {(code, 8 * dtype.itemsize): dtype for dtype, code in CODES.items()}


def install():
    flambeau._runtime.Session = Session
    flambeau.load = lambda path, threads=None: flambeau._model._from_bytes(
        Path(path).read_bytes(), 0
    )


def memory_of(x):
    """The bytes from its first element to its last."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.as_strided([last + 1 if x.numel() else 0], [1]).view(torch.uint8)


class Session:
    def __init__(self, model):
        self.function, self.file = model.functions[0], tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.file.write(model.to_bytes())
        self.file.flush()
        self.reset()

    def reset(self):
        command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", SERVER, self.file.name]
        self.server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        weakref.finalize(self, self.server.communicate)

    def set_random(self, seed, draws):
        assert (seed, draws) == (None, 0), "the server under qemu takes no seed"

    def run(self, function, arrays, as_numpy):
        assert function == 0
        inputs = [torch.from_dlpack(x) for x in arrays]
        self.write(len(inputs))
        for x in inputs:
            data = memory_of(x).numpy().tobytes()
            self.write(CODES[x.dtype], 8 * x.itemsize, x.ndim, *x.shape, *x.stride(), len(data))
            self.server.stdin.write(data)
        self.server.stdin.flush()
        if self.read():
            raise flambeau.InputError(self.server.stdout.read(self.read()).decode())
        outputs = [self.read_tensor() for _ in self.function.outputs]
        for x, is_written in zip(inputs, self.function.written, strict=True):
            data = self.server.stdout.read(self.read())
            if is_written:
                memoryview(memory_of(x).numpy())[:] = data
        return [y.numpy() if as_numpy else torch._C._to_dlpack(y) for y in outputs]

    def write(self, *numbers):
        self.server.stdin.write(struct.pack(f"{len(numbers)}q", *numbers))

    def read(self):
        return struct.unpack("q", self.server.stdout.read(8))[0]

    def read_tensor(self):
        dtype = DTYPES[self.read(), self.read()]
        shape = [self.read() for _ in range(self.read())]
        data = bytearray(self.server.stdout.read(self.read()))
        return (
            torch.frombuffer(data, dtype=dtype).view(shape)
            if data
            else torch.empty(shape, dtype=dtype)
        )
