// The checks on a call that come before any bytecode. The bytecode checks the sizes.
#pragma once

#include <dlpack/dlpack.h>

#include <span>

#include "abi/container.h"
#include "runtime/memory.h"

namespace flambeau {

using Ports = flatbuffers::Vector<flatbuffers::Offset<stored::Port>>;

/// Where in a call a tensor is given, for messages.
struct PortRef {
  const stored::Port& port;
  std::string_view role = "input";
};

/// Throws an InputError that names the tensor.
[[noreturn]] void reject(const PortRef& where, const std::string& problem);

/// Throws an InputError for a wrong count, dtype, rank or device, or a written input that cannot be
/// written.
void check_inputs(const stored::Function& function, std::span<const TensorView> inputs,
                  Backend backend);

/// Only the checks of the count and the ranks.
void check_shapes(const stored::Function& function, std::span<const TensorView> inputs);

/// The same checks as for the inputs, for the tensors that will receive the results.
void check_outputs(const stored::Function& function, std::span<const TensorView> inputs,
                   std::span<const TensorView> outputs, Backend backend);

/// "float32 [n, 768]"
std::string describe(const stored::Port& port);

/// The dtype with this DLPack code and width. Throws an InputError if there is none.
DType from_dlpack(uint8_t code, uint8_t bits, const PortRef& where);
/// Whether a DLPack device is the first CUDA device. Throws an InputError unless it is that device
/// or the CPU.
bool is_on_device(int type, int number, const PortRef& where);
uint8_t dlpack_code(DType dtype);
/// The caller frees the result by calling its deleter.
DLManagedTensor* to_dlpack(OutputTensor output);

}  // namespace flambeau
