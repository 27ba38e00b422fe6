#include "cli/call.h"

#include <cstring>
#include <iostream>
#include <random>

#include "base/error.h"
#include "cli/terminal.h"
#include "io/lexer.h"
#include "io/tensor_files.h"
#include "runtime/inputs.h"

namespace flambeau {
namespace {

StoredTensors read_inputs(const CallOptions& options) {
  StoredTensors given;
  if (!options.file_of_inputs.empty()) given = read_tensors(options.file_of_inputs);
  for (const std::string& input : options.named_inputs) {
    const std::string name = input.substr(0, input.find('='));
    if (!given.emplace(name, read_tensor(input.substr(name.size() + 1))).second) {
      throw InputError(cat("input '", name, "' is given twice"));
    }
  }
  return given;
}

OutputTensor invent(DType dtype, const Ints& shape) {
  if (is_complex(dtype)) return {invent(real_type(dtype), joined(shape, {2})).memory, dtype, shape};
  OutputTensor tensor{{}, dtype, shape};
  tensor.memory.reserve(checked_bytes(dtype, shape));
  std::mt19937_64 random(shape.size());
  const std::map<DType, int> fraction_bits{
      {DType::F64, 52}, {DType::F32, 23}, {DType::F16, 10}, {DType::BF16, 7}};
  uint64_t fixed = 1, free = 0;
  if (fraction_bits.contains(dtype)) {
    // The exponent of one half, with any sign and fraction.
    const uint64_t sign = fixed << (8 * size_of(dtype) - 1),
                   unit = fixed << fraction_bits.at(dtype);
    free = sign | (unit - 1);
    fixed = sign / 2 - unit * 2;
  }
  for (int64_t i = 0, count = tensor.view().count(); i < count; ++i) {
    const uint64_t bits = fixed | (random() & free);
    std::memcpy(static_cast<char*>(tensor.memory.data()) + i * size_of(dtype), &bits,
                size_of(dtype));
  }
  return tensor;
}

}  // namespace

Shapes parse_shapes(const std::vector<std::string>& given) {
  Shapes shapes;
  for (const std::string& text : given) {
    const std::string name = text.substr(0, text.find('=')),
                      sizes = text.substr(name.size() + 1) + "]";
    try {
      Lexer lexer(sizes);
      shapes[name] = lexer.list("]", [&] { return lexer.integer(); });
    } catch (const FormatError&) {
      throw InputError(cat("expected a shape such as ", name, "=2,128, got ", text));
    }
  }
  return shapes;
}

Workload workload_of(const CallOptions& options) {
  return [options, inputs = std::shared_ptr<CallInputs>()](Session& session) mutable {
    if (!inputs || inputs->are_written()) {
      inputs = std::make_shared<CallInputs>(session.model(), options);
    }
    session.set_random({0});  // Builds are compared, so they must draw the same numbers.
    return session.run(inputs->views(), inputs->function());
  };
}

Samples read_samples(const SampleOptions& options) {
  if (options.empty()) {
    throw InputError("--max-error needs real inputs to measure on: give --inputs or --input");
  }
  std::vector<CallOptions> calls = mapped(options.files, [](const std::string& text) {
    std::error_code ignored;
    const size_t sign = std::filesystem::exists(text, ignored) ? std::string::npos : text.find('=');
    if (sign == std::string::npos) return CallOptions{.file_of_inputs = text};
    return CallOptions{.method = text.substr(0, sign), .file_of_inputs = text.substr(sign + 1)};
  });
  if (!options.named_inputs.empty()) calls.push_back({.named_inputs = options.named_inputs});
  const auto read = [calls](const Model& model, const SampleVisitor& visit) {
    for (const CallOptions& call : calls) {
      const CallInputs inputs(model, call);
      visit(inputs.function(), inputs.views());
    }
  };
  const auto warn = [](const std::string& text) {
    std::cerr << "flambeau: warning: " << printable(text) << '\n';
  };
  return samples_of(read, warn, 0);
}

CallInputs::CallInputs(const Model& model, const CallOptions& options)
    : function_(options.method.empty() ? 0 : model.find_function(options.method)) {
  const stored::Function& function = model.function(function_);
  const auto& ports = *function.inputs();
  const std::string expected = join(ports, ", ", [](const stored::Port* port) {
    return cat(port->name()->str(), ": ", describe(*port));
  });
  StoredTensors given = read_inputs(options);
  Shapes shapes = parse_shapes(options.shapes), known = shapes;
  for (const auto& [name, tensor] : given) known[name] = tensor.shape;
  const std::vector<Ints> sizes =
      shapes_of_inputs(*std::unique_ptr<stored::FunctionT>(function.UnPack()), known);
  for (const stored::Port* port : ports) {
    const std::string name = port->name()->str();
    if (port->object() != nullptr) {
      throw InputError(cat("input '", name, "' is ", describe(*port),
                           ", which only Python or the C API can give"));
    }
    const auto entry = given.extract(name);
    const auto shape = shapes.extract(name);
    if (entry && shape) throw InputError(cat("input '", name, "' is given twice"));
    if (!entry && !options.invents_inputs) {
      throw InputError(cat("input '", name, "' is missing; the model takes ", expected));
    }
    memory_.push_back(entry ? copy_of(entry.mapped().view())
                            : invent(static_cast<DType>(port->dtype()), sizes[memory_.size()]));
    views_.push_back(memory_.back().view());
    are_written_ |= port->written();
  }
  if (given.empty() && shapes.empty()) return;
  throw InputError(cat("there is no input '",
                       given.empty() ? shapes.begin()->first : given.begin()->first,
                       "'; the model takes ", expected));
}

std::string CommandLineCall::describe_inputs() const {
  return join(sequence(0, std::ssize(inputs_.views())), ", ", [&](int64_t i) {
    return cat(function().inputs()->Get(i)->name()->str(), ": ",
               long_name(inputs_.views()[i].dtype), " [", join(inputs_.views()[i].shape), "]");
  });
}

void CommandLineCall::save(const std::vector<OutputTensor>& outputs,
                           const std::filesystem::path& path) const {
  const stored::Function& method = function();
  std::vector<std::pair<std::string, TensorView>> named;
  named.reserve(outputs.size() + inputs_.views().size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    named.emplace_back(method.outputs()->Get(i)->name()->str(), outputs[i].view());
  }
  for (size_t i = 0; i < inputs_.views().size(); ++i) {
    const stored::Port& port = *method.inputs()->Get(i);
    if (port.written()) named.emplace_back("written." + port.name()->str(), inputs_.views()[i]);
  }
  write_safetensors(path, named);
}

}  // namespace flambeau
