#include "runtime/inputs.h"

#include <array>

#include "base/error.h"

namespace flambeau {
namespace {

// Older DLPack headers lack these constants. The float8 codes are in the order of DType.
constexpr uint8_t kDlpackBool = 6;
constexpr std::array<uint8_t, 4> kDlpackFloat8{10, 12, 11, 13};

void check_rank(const PortRef& where, const TensorView& given) {
  const stored::Port& port = where.port;
  if (given.shape.size() != port.sizes()->size()) {
    reject(where, cat("expected rank ", port.sizes()->size(), ", as in ", port.shape()->str(),
                      ", got rank ", given.shape.size(), ", [", join(given.shape), "]"));
  }
}

void check_type(const PortRef& where, const TensorView& given, Backend backend) {
  const stored::Port& port = where.port;
  if (given.on_device && backend != Backend::Cuda) {
    reject(where, "it is in a GPU's memory, but the model was not compiled for cuda");
  }
  if (port.object() != nullptr || given.object.get() != nullptr) {
    if (port.object() != nullptr && port.object()->string_view() == given.object.type()) return;
    reject(where, cat("expected ", describe(port), ", got ",
                      given.object.get() == nullptr ? "a tensor" : given.object.type()));
  }
  const auto dtype = static_cast<DType>(port.dtype());
  if (given.dtype != dtype) {
    reject(where,
           cat("expected dtype ", long_name(dtype), ", got ", long_name(given.dtype),
               given.dtype == DType::F64 ? ", which is NumPy's default; convert it first" : ""));
  }
  check_rank(where, given);
  const int64_t bytes = checked_bytes(dtype, given.shape);
  if (given.data == nullptr && bytes != 0) reject(where, "its data is null");
}

void check_count(std::string_view role, const Ports& ports, std::span<const TensorView> given) {
  if (given.size() != ports.size()) {
    throw InputError(
        cat("expected ", ports.size(), " ", role, "s (",
            join(ports, ", ", [](const stored::Port* port) { return port->name()->str(); }),
            "), got ", given.size()));
  }
}

void check_types(std::string_view role, const Ports& ports, std::span<const TensorView> given,
                 Backend backend) {
  check_count(role, ports, given);
  for (size_t i = 0; i < given.size(); ++i) check_type({*ports[i], role}, given[i], backend);
}

/// `written` may itself be in `others`.
void check_writable(const PortRef& where, const TensorView& written, const Ports& ports,
                    std::span<const TensorView> others) {
  if (written.read_only) reject(where, "the model writes to it, but it is read-only");
  if (written.overlaps_itself()) {
    reject(where, "the model writes to it, but its elements share memory; pass a copy");
  }
  for (size_t i = 0; i < others.size(); ++i) {
    if (&others[i] == &written || ports[i]->object() != nullptr || !written.overlaps(others[i])) {
      continue;
    }
    reject(where, cat("the model writes to it, but it shares memory with '",
                      ports[i]->name()->str(), "'; pass a copy"));
  }
}

}  // namespace

void reject(const PortRef& where, const std::string& problem) {
  throw InputError(cat(where.role, " '", where.port.name()->str(), "': ", problem));
}

void check_inputs(const stored::Function& function, std::span<const TensorView> inputs,
                  Backend backend) {
  const Ports& ports = *function.inputs();
  check_types("input", ports, inputs, backend);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (ports[i]->written()) check_writable({*ports[i]}, inputs[i], ports, inputs);
  }
}

void check_shapes(const stored::Function& function, std::span<const TensorView> inputs) {
  check_count("input", *function.inputs(), inputs);
  for (size_t i = 0; i < inputs.size(); ++i) {
    check_rank({*function.inputs()->Get(i)}, inputs[i]);
    checked_bytes(inputs[i].dtype, inputs[i].shape);
  }
}

void check_outputs(const stored::Function& function, std::span<const TensorView> inputs,
                   std::span<const TensorView> outputs, Backend backend) {
  const Ports& ports = *function.outputs();
  check_types("input", *function.inputs(), inputs, backend);
  check_types("output", ports, outputs, backend);
  for (size_t i = 0; i < outputs.size(); ++i) {
    check_writable({*ports[i], "output"}, outputs[i], *function.inputs(), inputs);
    check_writable({*ports[i], "output"}, outputs[i], ports, outputs);
  }
}

std::string describe(const stored::Port& port) {
  if (port.object() != nullptr) return "a " + port.object()->str();
  return cat(long_name(static_cast<DType>(port.dtype())), " ", port.shape()->str());
}

bool is_on_device(int type, int number, const PortRef& where) {
  if (type == kDLCPU || type == kDLCUDAHost) return false;
  if (type == kDLCUDA && number == 0) return true;
  reject(where, type == kDLCUDA ? cat("it is on cuda:", number,
                                      ", but models run on cuda:0; set CUDA_VISIBLE_DEVICES")
                                : "expected a tensor in the CPU's memory or on a CUDA device");
}

uint8_t dlpack_code(DType dtype) {
  if (dtype == DType::Bool) return kDlpackBool;
  if (is_complex(dtype)) return kDLComplex;
  if (is_float8(dtype)) {
    return kDlpackFloat8.at(static_cast<int>(dtype) - static_cast<int>(DType::F8E4M3));
  }
  if (is_float(dtype)) return dtype == DType::BF16 ? kDLBfloat : kDLFloat;
  return is_unsigned(dtype) ? kDLUInt : kDLInt;
}

DLManagedTensor* to_dlpack(OutputTensor output) {
  struct Managed {
    explicit Managed(OutputTensor given) : output(std::move(given)) {}
    OutputTensor output;
    DLManagedTensor tensor;
  };
  auto* managed = new Managed(std::move(output));
  OutputTensor& x = managed->output;
  managed->tensor = {
      {.data = x.memory.data(),
       .device = {x.memory.backend() == Backend::Cuda ? kDLCUDA : kDLCPU, 0},
       .ndim = static_cast<int>(x.shape.size()),
       .dtype = {dlpack_code(x.dtype), static_cast<uint8_t>(8 * size_of(x.dtype)), 1},
       .shape = x.shape.data()},
      managed,
      [](DLManagedTensor* self) { delete static_cast<Managed*>(self->manager_ctx); }};
  return &managed->tensor;
}

DType from_dlpack(uint8_t code, uint8_t bits, const PortRef& where) {
  for (int i = 0; i < kDTypeCount; ++i) {
    const auto dtype = static_cast<DType>(i);  // I64 comes before Index, which no tensor has.
    if (dlpack_code(dtype) == code && 8 * size_of(dtype) == bits) return dtype;
  }
  const char* family = code == kDLComplex ? "complex" : "a type of width ";
  reject(where, cat("expected dtype ", long_name(static_cast<DType>(where.port.dtype())), ", got ",
                    family, int{bits}));
}

}  // namespace flambeau
