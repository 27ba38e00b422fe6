// What a call would do, from its bytecode and the sizes of its inputs. No kernel runs.
#pragma once

#include "abi/container.h"
#include "base/containers.h"

namespace flambeau {

struct DryRunReport {
  /// The memory of the outputs, plus what the session holds after a first call, not counting its
  /// state.
  int64_t working_bytes = 0;
  /// False if a size or a branch depends on data, so that the call may need more.
  bool is_exact = true;
  /// Why the call would fail, if it would.
  std::string refusal;
  /// The conditions that the call checks, other than the inputs' signature.
  std::vector<std::string> checks;
};

/// `shapes` has one shape for each input. `function` may come from an untrusted file: if it is
/// malformed, this throws a FormatError.
DryRunReport dry_run(const stored::FunctionT& function, const std::vector<Ints>& shapes,
                     bool is_gpu, int threads);

}  // namespace flambeau
