#include "driver/options.h"

#include <map>
#include <sstream>

#include "base/containers.h"
#include "base/error.h"

namespace flambeau {

Precision parse_precision(const std::string& policy) {
  using Level = Precision::Level;
  const std::map<std::string, Level> levels{
      {"highest", Level::Highest}, {"high", Level::High}, {"medium", Level::Medium}};
  if (levels.contains(policy)) return {levels.at(policy), levels.at(policy), policy};
  Precision precision{.policy = policy};
  for (const std::string& item : split_text(policy, ',')) {
    const std::string kind = item.substr(0, item.find('=')),
                      level = item.substr(item.find('=') + 1);
    if ((kind != "matmul" && kind != "conv") || !levels.contains(level)) {
      throw UnsupportedError(
          cat("unknown precision '", policy,
              "': use highest, high, medium, or a list such as matmul=high,conv=highest"));
    }
    (kind == "matmul" ? precision.matmul : precision.conv) = levels.at(level);
  }
  return precision;
}

std::optional<Quantisation> parse_quantisation(const std::string& name) {
  if (name.empty()) return std::nullopt;
  if (contains(kQuantisationNames, name)) {
    return static_cast<Quantisation>(position_of(kQuantisationNames, name));
  }
  throw UnsupportedError(
      cat("unknown quantisation '", name, "': use one of ", join(kQuantisationNames)));
}

Prefer parse_prefer(const std::string& name) {
  if (name == "speed" || name == "size") return name == "size" ? Prefer::Size : Prefer::Speed;
  throw InputError(cat("expected prefer to be speed or size, got '", name, "'"));
}

}  // namespace flambeau
