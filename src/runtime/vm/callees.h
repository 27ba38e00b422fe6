// The targets of the Call instruction: the runtime's built-in functions, and users' C functions.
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
  /// A callee with `returns_borrowed` sets each view itself. For others, tensors are preallocated.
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
  /// If false, the function takes host tensors, which are copied from and to a GPU as needed.
  bool takes_device_memory = false;
  bool is_pure = false;
};

/// A name that starts with "flambeau." is built in, and any other is in the library. Throws a
/// FormatError if the call does not fit a built-in function's signature.
Callee find_callee(const stored::Call& call, Program* library);

/// The runtime's `Side` for abi/builtins.h: the types of the operands while a function runs.
struct InCall {
  using Input = const TensorView*;
  using Output = TensorView*;
  using Number = int64_t;
  using Text = std::string_view;
};

}  // namespace flambeau
