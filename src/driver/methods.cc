#include "driver/methods.h"

#include <map>

#include "passes/passes.h"

namespace flambeau {
namespace {

/// One method's constant for a weight.
struct Holder {
  Module* method;
  Constant* constant;
};

/// The methods' weights, each with all its holders. A weight is identified by its address, as in
/// PyTorch.
std::map<const char*, std::vector<Holder>> table_of_weights(std::span<Module> methods) {
  std::map<const char*, std::vector<Holder>> table;
  for (Module& method : methods) {
    for (Constant& constant : method.constants) {
      if (!constant.data.view.empty()) {
        table[constant.data.view.data()].push_back({&method, &constant});
      }
    }
  }
  return table;
}

bool is_state(const Holder& holder) {
  return std::ranges::count(holder.method->parameters, holder.constant->value,
                            &Parameter::initial) != 0;
}

/// Turns the holder's constant into the shared state whose initial value is `initial`.
void share_state(const Holder& holder, const Constant& initial) {
  const auto& [module, constant] = holder;
  if (constant->value == initial.value) return;
  if (constant->value.type() != initial.value.type()) {
    throw UnsupportedError(cat("the methods see the buffer '", initial.name,
                               "' in different shapes; give each the whole of it"));
  }
  const auto own = std::ranges::find(module->parameters, constant->value, &Parameter::initial);
  if (own != module->parameters.end()) {
    own->initial = initial.value;
  } else {
    module->main.params.push_back(constant->value);
    module->parameters.push_back({.name = constant->name, .initial = initial.value});
  }
  constant->value = initial.value;
}

}  // namespace

void require_method_name(const std::string& name) {
  constexpr auto kTaken =
      std::to_array<std::string_view>({"asset", "main", "reset", "save", "session"});
  if (name.empty()) throw InputError("a method needs a name");
  if (name.starts_with('_') || contains(kTaken, name)) {
    throw InputError(
        cat("a method cannot be called '", name, "': a compiled model uses that name"));
  }
}

std::vector<Module> as_methods(std::vector<std::pair<std::string, Module>> programs) {
  std::vector<Module> methods;
  for (auto& [name, module] : programs) {
    require_method_name(name);
    if (std::ranges::count(methods, name, &Module::name) != 0) {
      throw InputError(cat("the method '", name, "' is given twice"));
    }
    // `lower_complex` replaces the values of complex constants, so it must run before any is
    // shared.
    methods.emplace_back(lower_complex(std::move(module))).name = name;
  }
  for (const auto& [memory, holders] : table_of_weights(methods)) {
    const auto writer = std::ranges::find_if(holders, is_state);
    if (writer == holders.end()) continue;
    for (const Holder& holder : holders) share_state(holder, *writer->constant);
  }
  return methods;
}

void find_tied_weights(std::span<Module> methods) {
  ValueSet multiplied;
  for (const Module& method : methods) {
    const Module plain = defer_widening(method);
    for (const Node& node : plain.main.nodes) {
      if (node.is<Matmul>() && node.as<Matmul>()->transposed &&
          node.inputs[Matmul::kRight].rank() == 2) {
        multiplied.insert(node.inputs[Matmul::kRight]);
      }
    }
  }
  for (const auto& [memory, holders] : table_of_weights(methods)) {
    for (const Holder& user : holders) {
      if (!multiplied.contains(user.constant->value)) continue;
      for (const auto& [method, constant] : holders) {
        constant->is_multiplied |=
            method != user.method && constant->value.type() == user.constant->value.type();
      }
    }
  }
}

}  // namespace flambeau
