#include "importer/obstacles.h"

#include "base/containers.h"

namespace flambeau {

void Obstacles::add(const Origin& origin, const std::string& details) {
  add(origin, "cannot compile " + origin.op,
      details.starts_with(' ') ? "\n" + details : "\n  " + details);
}

void Obstacles::add(const Origin& origin, const std::string& headline, const std::string& details) {
  // Each layer of a model repeats the same line of source.
  const std::string message =
      describe({.location = origin.location, .source = origin.source}, headline) + details;
  if (!contains(messages_, message)) messages_.push_back(message);
}

void Obstacles::report() const {
  if (messages_.empty()) return;
  const std::string list = join(messages_, "\n\n");
  throw UnsupportedError(messages_.size() == 1
                             ? list
                             : cat("the program has ", messages_.size(), " obstacles:\n\n", list));
}

}  // namespace flambeau
