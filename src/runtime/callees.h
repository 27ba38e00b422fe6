// What the instruction Call reaches: the runtime's built-in functions, and users' C functions.
#pragma once

#include <functional>

#include "runtime/library.h"
#include "runtime/memory.h"

namespace flambeau {

/// Row-major tensors, and objects.
struct CallFrame {
  std::vector<TensorView> inputs;
  /// A callee that lends its results sets each whole. Any other finds its tensors' memory here.
  std::vector<TensorView> outputs;
  Ints numbers;
  std::string_view text;
};

using Callee = std::function<void(CallFrame&)>;

/// A name that starts with "flambeau." is built in, and any other is in the library.
Callee find_callee(const std::string& name, const Library& library);

}  // namespace flambeau
