// From loop IR to code for a GPU. Compiling needs no GPU.
#pragma once

#include <span>
#include <string>

#include "base/target.h"
#include "loops/ir.h"

namespace flambeau {

struct GpuSource {
  std::string text;
  bool needs_true_float64 = false;  ///< If so, there is no version with `soft_float`.
};

/// CUDA C or OpenCL C, with each kernel under its name, as abi/kernel.h describes. With
/// `soft_float`, it is for an OpenCL device that has no float64.
GpuSource gpu_source(std::span<const Kernel> kernels, const Target& target,
                     bool soft_float = false);

/// The images that a driver can load, the most specific first. For CUDA it throws an
/// UnsupportedError if there is no NVRTC.
std::vector<std::string> compile_for_gpu(std::span<const Kernel> kernels, const Target& target);

/// The assembler's report of registers and spills for each architecture, followed by the PTX.
std::string ptx_listing(std::span<const Kernel> kernels, const Target& target);

}  // namespace flambeau
