// What quantising costs in accuracy, and which layers it comes from.
#pragma once

#include "tools/bisect/bisect.h"

namespace flambeau {

/// Each error is a `relative_error` against the program that is not quantised.
struct QuantisationReport {
  using Errors = std::vector<std::pair<std::string, double>>;

  Errors outputs;
  /// For each module, the worst output's error if it alone is quantised. The largest comes first.
  Errors layers;
};

QuantisationReport measure_quantisation(const Module& module, const Verification& how);

/// The outputs and the worst layers, as a table.
std::string describe(const QuantisationReport& report);

}  // namespace flambeau
