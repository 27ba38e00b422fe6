// Finds the first value of a program that a build computes wrongly.
#pragma once

#include "driver/pipeline.h"
#include "graph/probe.h"
#include "tools/workload.h"

namespace flambeau {

struct Difference {
  std::string name;
  Origin origin;
  std::string details;
  /// Whether the operator's converter is at fault. If not, the reference schedule is right, and the
  /// fault is in a pass or a schedule.
  bool is_in_converter = false;
};

/// Names the value, its module and source line, and what is at fault.
std::string describe(const Difference& difference);

struct Verification {
  CompileOptions options;
  Workload workload;
  /// See tools/bisect/compare.h. By default it suits the narrowest type that the program computes
  /// in.
  std::optional<double> tolerance = std::nullopt;
  int threads = 0;
  /// Compiles the build under test.
  std::function<void(Module, const CompileOptions&, OutputFile&)> compiler =
      [](Module module, const CompileOptions& how, OutputFile& file) {
        compile(std::move(module), how, file);
      };
};

/// The values that depend on random numbers, and so cannot match PyTorch's.
ValueSet random_values(const Function& function);

/// Compares every value with the reference schedule's.
std::optional<Difference> first_difference(Module module, const Verification& how);
/// Compares each probe with the tensor at the same position in `expected`.
std::optional<Difference> first_difference(const Module& module, const Probes& probes,
                                           std::span<const TensorView> expected,
                                           const Verification& how);

}  // namespace flambeau
