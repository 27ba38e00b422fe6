#include "cli/call.h"

#include "base/error.h"
#include "cli/tensor_files.h"
#include "runtime/inputs.h"

namespace flambeau {
namespace {

std::map<std::string, StoredTensor> read_inputs(const CallOptions& options) {
  std::map<std::string, StoredTensor> given;
  if (!options.safetensors_inputs.empty()) given = read_safetensors(options.safetensors_inputs);
  for (const std::string& input : options.npy_inputs) {
    const std::string name = input.substr(0, input.find('='));
    if (!given.emplace(name, read_npy(input.substr(name.size() + 1))).second)
      throw InputError(cat("input '", name, "' is given twice"));
  }
  return given;
}

OutputTensor copy_of(const TensorView& view) {
  OutputTensor copy{{}, view.dtype, view.shape};
  copy.memory.reserve(view.count() * size_of(view.dtype));
  view.copy_to(copy.memory.data());
  return copy;
}

}  // namespace

Call::Call(const CallOptions& options) : session_(Model::load(options.model, options.threads)) {
  const auto& ports = *session_.model().function().inputs();
  const std::string expected = join(ports, ", ", [](const stored::Port* port) {
    return cat(port->name()->str(), ": ", describe(*port));
  });
  std::map<std::string, StoredTensor> given = read_inputs(options);
  for (const stored::Port* port : ports) {
    const auto entry = given.extract(port->name()->str());
    if (!entry)
      throw InputError(
          cat("input '", port->name()->str(), "' is missing; the model takes ", expected));
    inputs_.push_back(memory_.emplace_back(copy_of(entry.mapped().view)).view());
  }
  if (!given.empty())
    throw InputError(
        cat("there is no input '", given.begin()->first, "'; the model takes ", expected));
}

void Call::save(const std::vector<OutputTensor>& outputs, const std::filesystem::path& path) const {
  const stored::Function& function = session_.model().function();
  std::vector<std::pair<std::string, TensorView>> named;
  for (size_t i = 0; i < outputs.size(); ++i)
    named.emplace_back(function.outputs()->Get(i)->name()->str(), outputs[i].view());
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const stored::Port& port = *function.inputs()->Get(i);
    if (port.written()) named.emplace_back("written." + port.name()->str(), inputs_[i]);
  }
  write_safetensors(path, named);
}

}  // namespace flambeau
