#include "driver/methods.h"

#include "passes/passes.h"

namespace flambeau {
namespace {

/// Makes the module's own constant over the same memory the state that `initial` starts.
void share_state(Module& module, const Constant& initial) {
  for (Constant& constant : module.constants) {
    if (constant.data.view.data() != initial.data.view.data() || constant.value == initial.value) {
      continue;
    }
    if (constant.value.type() != initial.value.type()) {
      throw UnsupportedError(cat("the methods see the buffer '", initial.name,
                                 "' in different shapes; give each the whole of it"));
    }
    const auto own = std::ranges::find(module.parameters, constant.value, &Parameter::initial);
    if (own != module.parameters.end()) {
      own->initial = initial.value;
    } else {
      module.main.params.push_back(constant.value);
      module.parameters.push_back({.name = constant.name, .initial = initial.value});
    }
    constant.value = initial.value;
  }
}

}  // namespace

void require_method_name(const std::string& name) {
  constexpr auto kTaken = std::to_array<std::string_view>({"main", "reset", "save", "session"});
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
    // That pass makes new values of complex constants, so it must come before any is shared.
    methods.emplace_back(lower_complex(std::move(module))).name = name;
  }
  for (const Module& writer : methods) {
    for (const Constant& constant : writer.constants) {
      if (std::ranges::count(writer.parameters, constant.value, &Parameter::initial) == 0) continue;
      for (Module& other : methods) share_state(other, constant);
    }
  }
  return methods;
}

}  // namespace flambeau
