// What every operator is made of. docs/adding-an-operator.md walks through one.
//
// An operator is a struct with a `name`, its `fields()`, a type rule `infer`, and one of:
//   define        gives the result as a formula over the operands
//   write         gives it as loops, where no formula would do. It may then have several results
//
// It may also declare what passes need to know about it:
//   access(operand)   how its kernel reads an operand, if its formula does not show that
//   cost(in)          the work that it does, if its formula does not show that
//   operand_axes      which operand axes to slice, in order to slice its result along an axis
//   is_foldable()     whether it may be constant-folded
//   keeps_layout      that its result must be stored, and in row-major order
//   writes_blocks     whether its generator can give whole blocks of a row to a fused Quantise
//   updates_base      that its result is its first operand, changed in place
//
// An operator is *tiled* if `write_tiled(op, Tiling)` is declared beside it. That function is its
// generator, in schedule/cpu/.
#pragma once

#include <string_view>
#include <tuple>

#include "base/error.h"
#include "graph/ops/cost.h"
#include "graph/value.h"

namespace flambeau {

struct Tiling;

/// How a kernel reads a value. The later the entry, the more it costs to inline the value's
/// producer.
enum class Access : uint8_t {
  Aligned,   ///< Once, at the kernel's own index.
  Once,      ///< Each element about once.
  Repeated,  ///< Each element many times.
  Hot,       ///< In the inner loop of a microkernel.
  Stored,    ///< Directly from memory, so it must be stored.
};

/// Pairs of an operand and one of its axes. The operands that are left out are needed whole.
using OperandAxes = std::vector<std::pair<int64_t, int64_t>>;

/// A named attribute. The list of them drives printing, parsing and the search for symbols.
template <class Op, class T>
struct Field {
  std::string_view name;
  T Op::* member;
};
template <class Op, class T>
Field(const char*, T Op::*) -> Field<Op, T>;

/// The operand types that a type rule sees, and the checks that it can make on them.
class Operands {
 public:
  /// A condition on sizes that can only be checked at run time.
  struct Obligation {
    Expr condition;
    std::string message;
  };

  explicit Operands(Types types) : types_(std::move(types)) {}

  const TensorType& operator[](size_t position) const { return types_.at(position); }
  const Types& types() const { return types_; }
  int64_t count() const { return std::ssize(types_); }
  const std::vector<Obligation>& obligations() const { return obligations_; }

  void require_count(int64_t least, int64_t most) const;
  /// Throws if the condition is false. If it cannot be proved, it becomes an obligation.
  template <class... Parts>
  void assume(const Expr& condition, const Parts&... message) {
    require(!refuted(condition), message...);
    if (!proved(condition)) obligations_.push_back({condition, cat(message...)});
  }
  /// The dtype and rank must match now, and the sizes now or at run time.
  void assume_type(size_t position, std::string_view role, const TensorType& expected);

 private:
  Types types_;
  std::vector<Obligation> obligations_;
};

void require_floating(const TensorType& x);
/// Each axis is in range, and none is repeated.
void require_axes(const TensorType& x, const Ints& axes);

}  // namespace flambeau
