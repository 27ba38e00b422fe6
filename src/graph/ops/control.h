// Operators that the VM runs itself. Their type rules are in graph/infer.cc, since they look at
// regions and may have any number of results.
#pragma once

#include "graph/ops/rules.h"

namespace flambeau {

/// Binds `symbol` to the one element of its operand: an index to an int64, a float to a float64.
/// This is how a size comes to depend on data.
struct Item {
  Expr symbol;

  static constexpr std::string_view name = "item";
  static auto fields() { return std::tuple{Field{"symbol", &Item::symbol}}; }
  bool operator==(const Item&) const = default;
};

/// Ends the call with an InputError unless `condition` holds. The message says what is expected,
/// and `got` what was there instead. Each "{}" in the two stands for the next of the `shown`
/// indices.
struct Assert {
  Expr condition;
  std::string message;
  Exprs shown = {};
  std::string got = {};

  static constexpr std::string_view name = "assert";
  static auto fields() {
    return std::tuple{Field{"condition", &Assert::condition}, Field{"message", &Assert::message},
                      Field{"shown", &Assert::shown}, Field{"got", &Assert::got}};
  }
  bool operator==(const Assert&) const = default;

  std::string text() const { return got.empty() ? message : cat(message, ", got ", got); }
};

/// Gives the results of the first region if `condition` holds, and else of the second. Each result
/// size on which the regions differ is bound to the next symbol in `sizes`.
struct Branch {
  Expr condition;
  Exprs sizes = {};

  static constexpr std::string_view name = "branch";
  static auto fields() {
    return std::tuple{Field{"condition", &Branch::condition}, Field{"sizes", &Branch::sizes}};
  }
  bool operator==(const Branch&) const = default;
};

/// Passes its operands through its region `count` times, with the symbol `step` counting from
/// zero. If conditional, the first operand is an int64 scalar, and the loop stops when it is zero.
struct Loop {
  Expr step, count;
  bool conditional = false;

  static constexpr std::string_view name = "loop";
  static auto fields() {
    return std::tuple{Field{"step", &Loop::step}, Field{"count", &Loop::count},
                      Field{"conditional", &Loop::conditional}};
  }
  bool operator==(const Loop&) const = default;
};

/// Calls a function of the runtime, or a user's C function. Calls keep their order, and only a pure
/// one is ever dropped. An opaque object, such as a KV cache, is a handle of type i64[], which has
/// meaning only to calls and as an input or output of the function.
struct Call {
  std::string function;
  Types results = {};
  /// For each operand and then each result, its object type, or "" for a tensor.
  std::vector<std::string> objects = {};

  // The other fields are for built-in functions. graph/calls.h fills them in from the signature.
  Exprs numbers = {};
  std::string text = {};
  bool returns_borrowed = false, writable = false, is_pure = false, is_provisional = false;
  /// With `returns_borrowed`: the symbols in the results' shapes that the call defines.
  Exprs sizes = {};

  static constexpr std::string_view name = "call";
  static auto fields() {
    return std::tuple{Field{"function", &Call::function},
                      Field{"results", &Call::results},
                      Field{"objects", &Call::objects},
                      Field{"numbers", &Call::numbers},
                      Field{"text", &Call::text},
                      Field{"returns_borrowed", &Call::returns_borrowed},
                      Field{"writable", &Call::writable},
                      Field{"is_pure", &Call::is_pure},
                      Field{"is_provisional", &Call::is_provisional},
                      Field{"sizes", &Call::sizes}};
  }
  bool operator==(const Call&) const = default;
};

inline TensorType object_type() { return {DType::I64, {}}; }

/// One kernel launch. Its region takes the operands as parameters, and sees no other value.
struct Fused {
  static constexpr std::string_view name = "fused";
  static auto fields() { return std::tuple{}; }
  bool operator==(const Fused&) const = default;
};

}  // namespace flambeau
