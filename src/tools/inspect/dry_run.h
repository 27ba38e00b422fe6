// What a call would do, from its bytecode and the sizes of its inputs. No kernel runs.
#pragma once

#include "abi/container.h"
#include "base/containers.h"

namespace flambeau {

struct DryRunReport {
  /// Of the outputs, and of what the session holds besides its state, after a first call.
  int64_t working_bytes = 0;
  /// False if a size or a branch depends on data, so that the call may need more.
  bool is_exact = true;
  /// Why the call would fail, if it would.
  std::string refusal;
  /// What it demands of its inputs besides their signature.
  std::vector<std::string> checks;
};

/// `shapes` has one for each input. The header need not be trusted: if it makes no sense, this
/// throws a FormatError.
DryRunReport dry_run(const stored::FunctionT& function, const std::vector<Ints>& shapes,
                     bool is_gpu, int threads);

}  // namespace flambeau
