#include "driver/precision.h"

#include <map>
#include <sstream>

#include "base/error.h"

namespace flambeau {

Precision Precision::parse(const std::string& policy) {
  const std::map<std::string, Level> levels{
      {"highest", Level::Highest}, {"high", Level::High}, {"medium", Level::Medium}};
  if (levels.contains(policy)) return {levels.at(policy), levels.at(policy)};
  Precision precision;
  std::istringstream items(policy + ",");
  for (std::string item; std::getline(items, item, ',');) {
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

}  // namespace flambeau
