#include "frontend/obstacles.h"

#include "base/containers.h"

namespace flambeau {

void Obstacles::add(const Origin& origin, const std::string& details) {
  // The module path is left out, so that a line of source is reported once and not once per layer.
  const Origin line{.location = origin.location, .source = origin.source};
  add(cat(describe(line, "cannot compile " + origin.op), details.starts_with(' ') ? "\n" : "\n  ",
          details));
}

void Obstacles::add(const std::string& message) {
  if (!contains(messages_, message)) messages_.push_back(message);
}

void Obstacles::report() const {
  if (!messages_.empty()) throw Obstructed(messages_);
}

Obstructed::Obstructed(std::vector<std::string> all)
    : UnsupportedError(
          cat(all.size() == 1 ? "" : cat("the program has ", all.size(), " obstacles:\n\n"),
              join(all, "\n\n"))),
      obstacles(std::move(all)) {}

}  // namespace flambeau
