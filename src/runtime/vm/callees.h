// What the instruction Call reaches: the runtime's built-in functions, and users' C functions.
#pragma once

#include <functional>

#include "abi/builtins.h"
#include "abi/container.h"
#include "runtime/memory.h"
#include "runtime/random_stream.h"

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
  int threads;
  RandomStream& random;
};

struct Callee {
  std::function<void(CallFrame&)> function;
  /// Otherwise its tensors are in the host's memory, and are copied if the model's are not.
  bool takes_device_memory = false;
  bool is_pure = false;
};

/// A name that starts with "flambeau." is built in, and any other is in the library. Throws a
/// FormatError if the call does not fit a built-in function's signature.
Callee find_callee(const stored::Call& call, Program* library);

/// What the operands of the functions in abi/builtins.h are while they run.
struct InCall {
  using Input = const TensorView*;
  using Output = TensorView*;
  using Number = int64_t;
  using Text = std::string_view;
};

}  // namespace flambeau
