#include "base/error.h"

#include <filesystem>

namespace flambeau {

std::string describe(const Origin& origin, std::string_view headline) {
  std::string text = origin.location.empty() ? cat(headline) : cat(origin.location, ": ", headline);
  if (!origin.module.empty()) text += cat(" (in ", origin.module, ")");
  if (!origin.source.empty()) text += cat("\n    ", origin.source);
  return text;
}

std::string describe(const Mismatch& mismatch) {
  std::string text = cat("  expected: ", mismatch.expected, "\n       got: ", mismatch.got);
  if (!mismatch.fix.empty()) text += cat("\n       fix: ", mismatch.fix);
  return text;
}

void invariant(bool condition, std::source_location where) {
  if (condition) return;
  throw Error(cat("internal error at ",
                  std::filesystem::path(where.file_name()).filename().string(), ":", where.line(),
                  "; please report it"));
}

}  // namespace flambeau
