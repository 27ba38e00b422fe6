// The list of operators, and what can be asked of any of them.
#pragma once

#include <variant>

#include "graph/ops/attention.h"
#include "graph/ops/control.h"
#include "graph/ops/conv.h"
#include "graph/ops/dequantise.h"
#include "graph/ops/diagonalise.h"
#include "graph/ops/factorisations.h"
#include "graph/ops/fft.h"
#include "graph/ops/lowered/contraction.h"
#include "graph/ops/lowered/direct_conv.h"
#include "graph/ops/lowered/pack.h"
#include "graph/ops/lowered/quantise.h"
#include "graph/ops/lowered/rounded_attention.h"
#include "graph/ops/lowered/split_attention.h"
#include "graph/ops/lowered/winograd.h"
#include "graph/ops/map.h"
#include "graph/ops/matmul.h"
#include "graph/ops/nms.h"
#include "graph/ops/norms.h"
#include "graph/ops/paged_attention.h"
#include "graph/ops/ragged_attention.h"
#include "graph/ops/recurrence.h"
#include "graph/ops/reflections.h"
#include "graph/ops/sequential.h"

namespace flambeau {

using Op = std::variant<
    // High-level operators, which front ends emit. passes/quantise/ also emits Dequantise.
    Map, Copy, Softmax, LayerNorm, GroupNorm, ChannelAffine, Matmul, GroupedMatmul, Conv, Attention,
    RaggedAttention, PagedAttention, Recurrence, Scan, TrueOffsets, Argsort, Scatter, Fft, Lu,
    Cholesky, TriangularSolve, Qr, Tridiagonalise, Bidiagonalise, Reflect, Diagonalise, Nms,
    Dequantise,
    // Lowered ones, which only passes emit.
    Contraction, Pack, Quantise, DirectConv, WinogradWindows, WinogradProduct,
    CompactWinogradProduct, RoundedAttention, SplitAttention, SplitPagedAttention,
    // Operators that the VM runs.
    Item, Assert, Branch, Loop, Call, Fused>;

template <class T>
concept DefinedByFormula = requires(const T& op, const Tensors& in) { op.define(in); };
template <class T, class Out>
concept WritesTo =
    requires(const T& op, Writer& w, const Tensors& in, const Out& out) { op.write(w, in, out); };
template <class T>
concept DefinedByLoops = WritesTo<T, Array> || WritesTo<T, Arrays>;
template <class T>
concept Tiled = requires(const T& op, const Tiling& tiling) { write_tiled(op, tiling); };

/// Calls `visit(name, member)` for each field. The members are const if `op` is.
template <class AnyOp, class Visit>
void for_each_field(AnyOp& op, Visit visit) {
  std::visit(
      [&](auto& each) {
        std::apply([&](const auto&... field) { (visit(field.name, each.*field.member), ...); },
                   each.fields());
      },
      op);
}

std::string_view name_of(const Op& op);
/// The operator of that name, with default fields.
std::optional<Op> find_op(std::string_view name);

bool has_formula(const Op& op);
/// Whether kernels compute it, rather than the VM.
bool is_computation(const Op& op);

/// Whether it is computed by microkernels. A kernel has at most one such operator.
bool is_tiled(const Op& op);

// Properties that an operator may declare, with their defaults. See graph/ops/rules.h.

/// How the operator reads an operand. Nullopt if that follows from its formula.
std::optional<Access> declared_access(const Op& op, int64_t operand);
/// The operand axes to slice in order to slice the result, of rank `rank`, along `axis`. Empty if
/// such a slice needs all of the operator's work.
OperandAxes operand_axes(const Op& op, int64_t axis, int64_t rank);
/// Whether it may be computed at compile time if its operands are constants.
bool is_foldable(const Op& op);
bool keeps_layout(const Op& op);
bool updates_base(const Op& op);
/// Whether a tiled operator with a result of this shape can give `quantiser` whole blocks.
bool writes_blocks(const Op& op, const Shape& result, const Quantise& quantiser);
/// Requires `is_computation(op)`.
Cost cost_of(const Op& op, const Tensors& in);

/// Requires `has_formula(op)`.
Tensor define(const Op& op, const Tensors& in);
/// For a computation that has no formula.
void write_loops(const Op& op, Writer& w, const Tensors& in, const Arrays& out);

/// The symbols that the operator gives a value to.
Exprs bound_symbols(const Op& op);

}  // namespace flambeau
