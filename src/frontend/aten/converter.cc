#include "frontend/aten/converter.h"

#include "frontend/aten/families.h"

namespace flambeau {
namespace {

const std::map<std::string, Converter, std::less<>>& table() {
  static const auto by_name = [] {
    std::map<std::string, Converter, std::less<>> all;
    for (const auto family : aten::kFamilies) {
      for (const Converter& converter : family()) {
        std::istringstream names{std::string(converter.names)};
        for (std::string name; names >> name;) invariant(all.emplace(name, converter).second);
      }
    }
    return all;
  }();
  return by_name;
}

/// "add" for "add_", and "__and__" for "__iand__".
std::optional<std::string> functional_name(const std::string& name) {
  if (name.starts_with("__i") && name != "__invert__") return "__" + name.substr(3);
  if (name.ends_with('_') && !name.ends_with("__")) return name.substr(0, name.size() - 1);
  return std::nullopt;
}

}  // namespace

std::string base_name(std::string_view op) {
  const size_t first = op.find('.') + 1;
  return std::string(op.substr(first, op.find('.', first) - first));
}

bool is_in_place(std::string_view op) { return functional_name(base_name(op)).has_value(); }

std::optional<Conversion> find_conversion(std::string_view op) {
  const std::string name =
      op.starts_with("aten.") ? base_name(op) : cat(op.substr(0, op.find('.')), ".", base_name(op));
  const auto find = [](std::string_view key) {
    const auto found = table().find(key);
    return found == table().end() ? nullptr : &found->second;
  };
  const std::optional<std::string> functional = functional_name(name);
  if (const Converter* c = find(name) != nullptr ? find(name) : find(functional.value_or(""))) {
    // An in-place view, such as `squeeze_`, changes no element.
    return Conversion{c->convert, c->aliasing, functional && c->aliasing == Aliasing::Never};
  }
  const Converter* view = name.ends_with("_copy") ? find(name.substr(0, name.size() - 5)) : nullptr;
  if (view == nullptr || view->aliasing == Aliasing::Never) return std::nullopt;
  return Conversion{view->convert, Aliasing::Never, false};
}

Results convert_as(std::string_view name, Builder& b, NamedArgs values, int64_t result_count) {
  Args args("default", std::move(values), result_count);
  Results results = table().find(name)->second.convert(b, args);
  args.require_all_read();
  return results;
}

Results convert_with(std::string_view name, Builder& b, Args& args, NamedArgs changes) {
  args.exchange(changes);
  Results results = table().find(name)->second.convert(b, args);
  args.exchange(changes);
  return results;
}

std::vector<std::string> supported_operators() {
  return mapped(table(), [](const auto& entry) {
    return entry.first.find('.') != std::string::npos ? entry.first : "aten." + entry.first;
  });
}

}  // namespace flambeau
