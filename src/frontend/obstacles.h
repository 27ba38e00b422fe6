// The importer's diagnostics: the reasons why a program cannot be compiled.
#pragma once

#include <string>
#include <vector>

#include "base/error.h"

namespace flambeau {

struct Obstructed : UnsupportedError {
  explicit Obstructed(std::vector<std::string> all);

  std::vector<std::string> obstacles;
};

/// Everything that stands in the way of compiling, so that it can be reported at once.
class Obstacles {
 public:
  void add(const Origin& origin, const std::string& details);
  void add(const std::string& message);
  /// Throws an Obstructed error if there are any.
  void report() const;

 private:
  std::vector<std::string> messages_;
};

}  // namespace flambeau
