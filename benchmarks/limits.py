"""What the processor can do at most, as calls that can take turns with a model."""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

SOURCE = r"""
#ifdef __AVX512F__
enum { lanes = 16, chains = 12 };
#else
enum { lanes = 8, chains = 12 };
#endif
typedef float vector __attribute__((vector_size(4 * lanes), aligned(4)));

/* Without memory, every step takes the same term. */
float run(long steps, const vector* memory) {
  vector sums[chains] = {0}, term = {0};
  long rounds = steps / (lanes * chains);
  if (memory) {
    for (long i = 0; i < rounds; ++i)
#pragma GCC unroll 12
      for (int c = 0; c < chains; ++c) sums[c] += memory[c * rounds + i];
  } else {
    for (long i = 0; i < rounds; ++i)
#pragma GCC unroll 12
      for (int c = 0; c < chains; ++c)
        __asm__ volatile("vfmadd231ps %1, %1, %0" : "+v"(sums[c]) : "v"(term));
  }
#pragma GCC unroll 12
  for (int c = 0; c < chains; ++c) term += sums[c];
  return term[0];
}
"""


class Limits:
    def __init__(self, threads: int) -> None:
        with tempfile.NamedTemporaryFile(suffix=".so") as library:
            command = ["cc", "-O2", "-march=native", "-shared", "-xc", "-", "-o", library.name]
            subprocess.run(command, input=SOURCE, text=True, check=True)
            self.run = ctypes.CDLL(library.name).run
        self.run.argtypes = ctypes.c_long, ctypes.c_void_p
        self.threads, self.pool = threads, ThreadPoolExecutor(threads)

    def multiply_adds(self, count: int) -> Callable[[], object]:
        shares = [count // self.threads] * self.threads
        return lambda: list(self.pool.map(lambda share: self.run(share, None), shares))

    def reads(self, floats: int) -> Callable[[], object]:
        shares = np.array_split(np.ones(floats, np.float32), self.threads)
        return lambda: list(self.pool.map(lambda x: self.run(x.size, x.ctypes.data), shares))
