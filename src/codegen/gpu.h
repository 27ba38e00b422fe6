// From loop IR to code for a GPU. Compiling needs no GPU.
#pragma once

#include <span>
#include <string>

#include "base/target.h"
#include "loops/ir.h"

namespace flambeau {

/// CUDA C or OpenCL C, with each kernel under its name, as abi/kernel.h describes.
std::string gpu_source(std::span<const Kernel> kernels, Backend backend);

/// What a driver loads, the most specific first. For CUDA it throws an UnsupportedError if there is
/// no NVRTC.
std::vector<std::string> compile_for_gpu(std::span<const Kernel> kernels, Backend backend);

/// PTX, after the assembler's report of registers and spills for each architecture.
std::string ptx_listing(std::span<const Kernel> kernels);

}  // namespace flambeau
