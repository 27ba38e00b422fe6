// An emulator for NVIDIA's driver, NVRTC and cuBLASLt, built against their real headers. It runs
// the generated CUDA source on the host, and says nothing of a GPU's speed.
//
//   streams.cc    defers each stream's work until something waits for it
//   memory.cc     allocates in a stream's order, and spoils memory that nobody owns
//   modules.cc    compiles the source for the host, behind cuda_on_host.h
//   threads.cc    runs a block's threads, with barriers and warp operations
//   driver.cc     the rest of the driver
//   cublas.cc     computes products from their descriptors
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

namespace emulator {

/// tests/python/support/emulator.py reads these too.
struct Counts {
  int64_t waits = 0;                     ///< The times that the host was held up by a stream.
  int64_t kernels = 0, graphs = 0;       ///< Launches. A graph's kernels are not counted.
  int64_t uploaded = 0, downloaded = 0;  ///< Bytes.
};

/// What it has been asked for, and how it is to misbehave.
struct Log : Counts {
  std::set<const void*> live;  ///< Allocations.
  std::set<const void*> streams;
  std::vector<const void*> first_arguments;  ///< Of each launch.
  std::vector<std::string> compute_types;    ///< Of each product.
  int refused_images = 0, captures = 0;

  size_t free_bytes = size_t{8} << 30;
  int status_of_allocating = 0, status_of_loading = 0, status_of_choosing = 0;
  int status_of_foreign_image = 209;  ///< CUDA_ERROR_NO_BINARY_FOR_GPU

  // With one of these, it acts as if its caller had made that mistake.
  bool transposes_operand = false, frees_on_default_stream = false;
  int missing_barrier = -1;  ///< Its position in the source.
};

Log& log();

/// How much of what is freed the pool of memory keeps.
uint64_t release_threshold();

}  // namespace emulator
