// One task reduces one row, so a few long rows would leave most of a processor idle. Such rows are
// cut into pieces of a fixed size, and a second kernel combines the pieces' results. The pieces do
// not depend on the thread count, so results are bit-identical for any count.
#include "expr/traverse.h"
#include "graph/builder.h"
#include "graph/formulas.h"
#include "loops/reduction.h"
#include "loops/views.h"
#include "passes/passes.h"

namespace flambeau {
namespace {

/// The elements in one piece: the work of one task on a CPU, or of one thread block on a GPU.
constexpr int64_t kCpuPiece = 16384, kGpuPiece = 4096;
/// A row is long if it makes at least this many pieces.
constexpr int64_t kFewestPieces = 4;
constexpr int64_t kFewRows = 64;
/// The pixels in one piece of a pooled image.
constexpr int64_t kImagePiece = 256;

class ReductionSplitter {
 public:
  ReductionSplitter(Builder& b, Shape shape, bool by_blocks)
      : b_(b),
        shape_(std::move(shape)),
        by_blocks_(by_blocks),
        piece_(by_blocks ? kGpuPiece : kCpuPiece) {}

  /// `reduction` is a subexpression of a formula whose shape is `shape_`.
  std::optional<Expr> split(const Expr& reduction) {
    const Index own = coordinates(shape_);
    const Expr length = element_count(extents_of(counters_of(reduction)));
    const auto is_inner = [&](const Expr& v) { return v.is_counter() && !contains(own, v); };
    const auto varies = [](const Expr& e) { return e.is_counter() || e.kind() == Kind::Load; };
    const Shape rows = mapped(own, [&](const Expr& i) {
      return i.is_counter() && depends_on(reduction, i) ? i.extent() : 1;
    });
    if (std::ranges::any_of(free_variables(reduction), is_inner) ||
        std::ranges::any_of(nodes_of(length), varies)) {
      return std::nullopt;
    }
    const bool is_long = pays(rows, length);
    if (!is_long && !pools_an_image(reduction, rows, length)) return std::nullopt;
    const Value pieces = b_.emit(reduce_pieces(reduction, rows, is_long ? piece_ : kImagePiece));
    const Shape counts = part(pieces.shape(), 0, pieces.rank() - std::ssize(rows));
    const Value all = b_.emit(compute(rows, [&](const Index& i) {
      return cast(reduction.type(),
                  reduce_over(combiner_of(reduction), counts,
                              [&](const Index& k) { return pieces(joined(k, i)); }));
    }));
    return all.element();
  }

 private:
  bool pays(const Shape& rows, const Expr& length) const {
    const bool may_be_long = !proved(length < kFewestPieces * piece_);
    if (by_blocks_) return may_be_long && guess(element_count(rows)) <= kFewRows;
    // On a CPU a dynamic batch size is ignored, so a row's result is bit-identical in any batch.
    const bool is_long = guess(length) >= kFewestPieces * piece_;
    const bool are_few = proved(element_count(rows) <= kFewRows);
    // Splitting costs a softmax or a norm more, since each of its reductions becomes separate
    // kernels.
    if (rows != shape_) return is_long && are_few;
    return is_long || (are_few && may_be_long);
  }

  /// Whether this pools over a whole image. Unsplit, each task would read a few channels of every
  /// pixel, which other cores have just written. With a piece of the image, a task reads memory in
  /// order.
  bool pools_an_image(const Expr& reduction, const Shape& rows, const Expr& length) const {
    return !by_blocks_ && rows == shape_ && reduction.args().size() == 3 &&
           proved(length >= 3 * kImagePiece) && proved(length < kFewestPieces * piece_);
  }

  /// Returns [pieces..., rows...]. Only one of the reduction's loops is split, so that no index
  /// needs a division. The loops outside it enumerate the pieces, and the loops inside it stay
  /// whole.
  Tensor reduce_pieces(const Expr& reduction, const Shape& rows, int64_t piece) const {
    const Combiner combiner = combiner_of(reduction);
    const Exprs counters = counters_of(reduction);
    const Shape extents = mapped(extents_of(counters), [](const Expr& n) { return max(n, 0); });
    int64_t cut = std::ssize(extents) - 1;
    while (cut > 0 && !element_count(part(extents, 0, cut)).is(1) &&
           guess(element_count(part(extents, cut))) < piece) {
      --cut;
    }
    const Shape inside = part(extents, cut + 1);
    const Expr step = max(piece / max(element_count(inside), 1), 1);
    const Shape counts = joined(part(extents, 0, cut), {ceil_div(extents[cut], step)});
    // A CPU sums a long row in float64, so the pieces' sums are float64 too.
    const DType dtype = by_blocks_ ? reduction.type() : accumulator_type(reduction, piece);
    const Exprs replaced = joined(coordinates(shape_), counters);
    return compute(joined(counts, rows), [&](const Index& i) {
      const Expr first = i[cut] * step;
      const Shape within = joined({min(extents[cut] - first, step)}, inside);
      return reduce_over(combiner, within, [&](const Index& k) {
        const Index position = joined(part(i, 0, cut), with(k, 0, first + k[0]));
        const Index values = joined(part(i, cut + 1), position);
        return cast(dtype, substitute(reduction.arg(0), replaced, values));
      });
    });
  }

  Builder& b_;
  Shape shape_;
  bool by_blocks_;
  int64_t piece_;
};

Value split_scan(Builder& b, const Scan& scan, const Tensor& given) {
  const Tensor x = cast(Scan::accumulator(given.dtype()), given);
  const int64_t axis = scan.axis;
  const Expr neutral = identity(scan.combiner, x.dtype());
  const Shape cut =
      inserted(with(x.shape(), axis, kGpuPiece), axis, ceil_div(x.size(axis), kGpuPiece));
  const Tensor pieces = compute(cut, [&](const Index& i) {
    return read_or(x, with(without(i, axis), axis, i[axis] * kGpuPiece + i[axis + 1]), neutral);
  });
  const Value within = b.emit(Scan{scan.combiner, axis + 1}, {pieces});
  const Value through = b.emit(scan, {pick(within, axis + 1, kGpuPiece - 1)});
  return b.emit(compute(x.shape(), [&](const Index& i) {
    const Expr piece = i[axis] / kGpuPiece;
    return cast(given.dtype(),
                combine(scan.combiner, read_or(through, with(i, axis, piece - 1), neutral),
                        within(inserted(with(i, axis, i[axis] % kGpuPiece), axis, piece))));
  }));
}

}  // namespace

Module split_reductions(Module module, Workers workers) {
  const bool by_blocks = workers == Workers::Blocks;
  module.main = rewrite(module.main, [&](Builder& b, const Node& node) -> std::optional<Values> {
    if (const auto* scan = node.as<Scan>()) {
      const Value& x = node.inputs[0];
      const bool are_few = guess(element_count(without(x.shape(), scan->axis))) <= kFewRows;
      if (!by_blocks || !are_few || proved(x.size(scan->axis) < kFewestPieces * kGpuPiece)) {
        return std::nullopt;
      }
      return Values{split_scan(b, *scan, x)};
    }
    if (is_tiled(node.op) || !has_formula(node.op)) return std::nullopt;
    const Tensor formula = formula_of(node);
    ReductionSplitter splitter(b, formula.shape(), by_blocks);
    const Expr element = rewrite(formula.element(), [&](const Expr& e) {
      return e.kind() == Kind::Reduce ? splitter.split(e).value_or(e) : e;
    });
    if (element == formula.element()) return std::nullopt;
    return Values{b.emit(Tensor(formula.shape(), element))};
  });
  return module;
}

}  // namespace flambeau
