// The inputs on which quantising is measured.
#pragma once

#include <filesystem>

#include "tools/workload.h"

namespace flambeau {

struct Samples {
  /// Makes every call, and returns all their outputs.
  Workload all;
  /// The same for a few calls, which are made again for each layer. `all` has run before.
  Workload few;
  int threads = 0;
  /// The folder for the builds that are tried. If unset, they stay in memory.
  std::optional<std::filesystem::path> scratch = std::nullopt;
};

/// Takes a method's position in the model, and the inputs of one call.
using SampleVisitor = std::function<void(int method, std::span<const TensorView> inputs)>;
/// Visits each of a user's calls. It gets the model, so that it can match them with its ports.
using SampleReader = std::function<void(const Model&, const SampleVisitor&)>;

/// The calls are read once, and copied. `warn` is told if their inputs look like noise.
Samples samples_of(SampleReader read, std::function<void(const std::string&)> warn, int threads);

}  // namespace flambeau
