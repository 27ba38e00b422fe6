// What the instruction Call reaches: the runtime's built-in functions, and users' C functions.
#pragma once

#include <functional>

#include "runtime/memory.h"

namespace flambeau {

/// Row-major tensors, and objects.
struct CallFrame {
  std::vector<TensorView> inputs;
  /// A callee that lends its results sets each whole. Any other finds its tensors' memory here.
  std::vector<TensorView> outputs;
  Ints numbers;
  std::string_view text;
  Device& device;
  Allocation& scratch;
};

struct Callee {
  std::function<void(CallFrame&)> function;
  /// Otherwise its tensors are in the host's memory, and are copied if the model's are not.
  bool takes_device_memory = false;
};

/// A name that starts with "flambeau." is built in, and any other is in the library.
Callee find_callee(const std::string& name, Program* library);

}  // namespace flambeau
