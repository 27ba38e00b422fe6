#include "runtime/inputs.h"

#include "base/error.h"

namespace flambeau {
namespace {

constexpr uint8_t kDlpackBool = 6;  // Older headers lack the name.

[[noreturn]] void reject(const stored::Port& port, const std::string& problem) {
  throw InputError(cat("input '", port.name()->str(), "': ", problem));
}

void check_type(const stored::Port& port, const TensorView& input, Backend backend) {
  if (input.on_device && backend != Backend::Cuda) {
    reject(port, "it is in a GPU's memory, but the model was not compiled for cuda");
  }
  if (port.object() != nullptr || input.object.get() != nullptr) {
    if (port.object() != nullptr && port.object()->string_view() == input.object.type()) return;
    reject(port, cat("expected ", describe(port), ", got ",
                     input.object.get() == nullptr ? "a tensor" : input.object.type()));
  }
  const auto dtype = static_cast<DType>(port.dtype());
  if (input.dtype != dtype) {
    reject(port, cat("expected dtype ", long_name(dtype), ", got ", long_name(input.dtype)));
  }
  if (input.shape.size() != port.sizes()->size()) {
    reject(port, cat("expected rank ", port.sizes()->size(), ", as in ", port.shape()->str(),
                     ", got rank ", input.shape.size(), ", [", join(input.shape), "]"));
  }
  const int64_t bytes = checked_bytes(dtype, input.shape);
  if (input.data == nullptr && bytes != 0) reject(port, "its data is null");
}

struct Managed {
  explicit Managed(OutputTensor from)
      : output(std::move(from)), tensor{describe(), this, release} {}

  DLTensor describe() {
    return {output.memory.data(),
            {output.memory.backend() == Backend::Cuda ? kDLCUDA : kDLCPU, 0},
            static_cast<int>(output.shape.size()),
            {dlpack_code(output.dtype), static_cast<uint8_t>(8 * size_of(output.dtype)), 1},
            output.shape.data(),
            nullptr,
            0};
  }

  static void release(DLManagedTensor* self) { delete static_cast<Managed*>(self->manager_ctx); }

  OutputTensor output;
  DLManagedTensor tensor;
};

}  // namespace

void check_inputs(const stored::Function& function, std::span<const TensorView> inputs,
                  Backend backend) {
  const auto& ports = *function.inputs();
  if (inputs.size() != ports.size()) {
    throw InputError(
        cat("expected ", ports.size(), " inputs (",
            join(ports, ", ", [](const stored::Port* port) { return port->name()->str(); }),
            "), got ", inputs.size()));
  }
  for (size_t i = 0; i < inputs.size(); ++i) check_type(*ports[i], inputs[i], backend);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!ports[i]->written()) continue;
    if (inputs[i].read_only) reject(*ports[i], "the model writes to it, but it is read-only");
    if (inputs[i].overlaps_itself()) {
      reject(*ports[i], "the model writes to it, but its elements share memory; pass a copy");
    }
    for (size_t other = 0; other < inputs.size(); ++other) {
      if (other == i || ports[other]->object() != nullptr || !inputs[i].overlaps(inputs[other]))
        continue;
      reject(*ports[i], cat("the model writes to it, but it shares memory with '",
                            ports[other]->name()->str(), "'; pass a copy"));
    }
  }
}

std::string describe(const stored::Port& port) {
  if (port.object() != nullptr) return "a " + port.object()->str();
  return cat(long_name(static_cast<DType>(port.dtype())), " ", port.shape()->str());
}

bool is_on_device(int type, int number, const stored::Port& port) {
  if (type == kDLCPU || type == kDLCUDAHost) return false;
  if (type == kDLCUDA && number == 0) return true;
  reject(port, type == kDLCUDA ? cat("it is on cuda:", number,
                                     ", but models run on cuda:0; set CUDA_VISIBLE_DEVICES")
                               : "expected a tensor in the CPU's memory or on a CUDA device");
}

uint8_t dlpack_code(DType dtype) {
  if (dtype == DType::Bool) return kDlpackBool;
  if (is_float(dtype)) return dtype == DType::BF16 ? kDLBfloat : kDLFloat;
  return is_unsigned(dtype) ? kDLUInt : kDLInt;
}

DLManagedTensor* to_dlpack(OutputTensor output) {
  return &(new Managed(std::move(output)))->tensor;
}

DType from_dlpack(uint8_t code, uint8_t bits, const stored::Port& port) {
  for (int i = 0; i < static_cast<int>(DType::Index); ++i) {
    const auto dtype = static_cast<DType>(i);
    if (dlpack_code(dtype) == code && 8 * size_of(dtype) == bits) return dtype;
  }
  const char* family = code == kDLUInt      ? "uint"
                       : code == kDLComplex ? "complex"
                                            : "a type of width ";
  reject(port, cat("expected dtype ", long_name(static_cast<DType>(port.dtype())), ", got ", family,
                   int{bits}));
}

}  // namespace flambeau
