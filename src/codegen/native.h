// From loop IR to native code, in this process.
#pragma once

#include <span>
#include <string>

#include "base/progress.h"
#include "base/target.h"
#include "loops/ir.h"

namespace flambeau {

/// A shared object that exports each kernel under its name, as abi/kernel.h describes.
/// It also holds what the object files in `others` define.
std::string compile_kernels(std::span<const Kernel> kernels, const Target& target,
                            const std::vector<std::string>& others = {},
                            const Progress& progress = {});

/// Assembles text in the syntax of the GNU assembler into an object file.
std::string assemble_text(const std::string& text, const Target& target);

/// The same code as `compile_kernels` makes, for people to read.
std::string llvm_listing(std::span<const Kernel> kernels, const Target& target);
std::string assembly_listing(std::span<const Kernel> kernels, const Target& target);

}  // namespace flambeau
