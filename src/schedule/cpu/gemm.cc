// The generator for contractions: GEMM over packed weights, in the GotoBLAS loop order.
//   parallel for each block of MC rows and NR columns
//     for each KC of K            B's KC x NR panels stay in L1 while the rows of A stream past
//       unpack B                  if it is stored in fewer bits, and there are many rows
//       for each MR rows          the microkernel, which adds to the block's totals. Quantised
//                                 operands are summed in int32, and scaled after each block
//         prefetch                a share of the next KC of B, and what the epilogue will touch
//         epilogue                after the last KC: bias, activation and residual, as fused
// A is never packed. For a convolution it is an implicit im2col: K is split into the loops over
// the window and the channels, so the microkernel needs no division.
#include "schedule/cpu/gemm.h"

#include <bit>

#include "expr/dot.h"
#include "expr/polynomial.h"
#include "expr/traverse.h"
#include "schedule/axes.h"

namespace flambeau {
namespace {

/// MC: a multiple of the tile heights 4, 6 and 8, and large enough that fetching B's panels takes a
/// small part of the time.
constexpr int64_t kMc = 216;
/// KC, in steps. 128 x 48 floats take 24 KB, which leaves room in the smallest L1. It is the same
/// on every processor, since it sets the order of the sums.
constexpr int64_t kKc = 128;
/// With this few rows the weights are read at a steady rate, and the hardware prefetches them.
constexpr int64_t kMostStreamingRows = 2;
/// With this many rows, weights that fit in half of L2 are already cached for most of the blocks.
constexpr int64_t kFewestReusingRows = 768;
/// With this few rows, the epilogue touches too little memory to be worth a prefetch.
constexpr int64_t kMostUnfetchedRows = 32;
/// With more rows, half-precision weights are widened once, and not by each tile. That must be
/// known when compiling, since code for both ways would double the kernel's size.
constexpr int64_t kMostWideningRows = 64;

/// Splits one of the loops along K, so that the loops inside the split make at most KC steps. Each
/// iteration of the innermost loop is a *unit*, which has `unit` steps.
class KBlocks {
 public:
  KBlocks(Shape extents, int64_t unit, int64_t kc)
      : extents_(std::move(extents)), split_(std::ssize(extents_) - 1) {
    const int64_t most = kc / unit;
    while (split_ > 0 && proved(element_count(part(extents_, split_)) <= most)) --split_;
    const int64_t inner_units = element_count(part(extents_, split_ + 1))->range.hi;
    step_ = std::max<int64_t>(most / std::max<int64_t>(inner_units, 1), 1);
    // A known length is cut evenly, into multiples of the microkernel's unrolling.
    if (const int64_t length = extents_[split_].as_int().value_or(0); length > 0) {
      const bool is_innermost = split_ + 1 == std::ssize(extents_);
      const int64_t round = is_innermost ? std::max<int64_t>(kUnrolledSteps / unit, 1) : 1;
      step_ = constant(ceil_div(length, ceil_div(length, step_) * round)) * round;
    }
  }

  /// The loops over the blocks, and then those inside one.
  Shape outer() const {
    return joined(part(extents_, 0, split_), {ceil_div(extents_[split_], step_)});
  }
  Shape inner(const Index& block) const {
    return joined({min(extents_[split_] - block.back() * step_, step_)},
                  part(extents_, split_ + 1));
  }
  /// The index in the original, unsplit loops.
  Index position(const Index& block, const Index& k) const {
    return joined(part(block, 0, split_), with(k, 0, block.back() * step_ + k[0]));
  }

 private:
  Shape extents_;
  int64_t split_;
  int64_t step_ = 1;
};

bool weights_need_prefetch(const ResultBlock::Plan& plan, const Target& target) {
  const Expr bytes = element_count(plan.matrices) * plan.k * plan.n * size_of(plan.dtype);
  const Expr stay_in_cache = plan.m >= kFewestReusingRows && bytes <= target.l2_bytes / 2;
  return !proved(plan.m <= kMostStreamingRows || stay_in_cache);
}

bool choose_flag(Knobs& knobs, const std::string& name, bool usual) {
  return knobs.choose(name, usual ? 1 : 0, {0, 1}) == 1;
}

/// The element or word of A at `step` along K. Elements that are adjacent in memory are read as one
/// word.
Expr step_of(const Encoded& a, const Index& line, const Expr& step) {
  if (!a.is_unpacked()) return a.step(joined(line, {step}));
  const NumberFormat& format = a.format();
  const auto element = [&](const Expr& k) {
    return a.word(joined(line, {step * format.interleave + k}));
  };
  const Expr k = counter("k", format.interleave), any = element(k);
  if (any.kind() == Kind::Load && stride_along(any.arg(1), k) == Expr(1)) {
    return word_at(format.word(), element(0));
  }
  return word_of(format.word(), mapped(sequence(0, format.interleave), element));
}

class GemmWriter {
 public:
  /// With `adds`, the product is added to the totals that the block already has.
  GemmWriter(const Tiling& tiling, const Factors& factors, const ResultBlock& block,
             const RowEpilogue& epilogue, const Index& matrix, bool adds)
      : w_(tiling.w),
        factors_(factors),
        b_(factors.right),
        block_(block),
        plan_(block.plan()),
        epilogue_(epilogue),
        adds_(adds),
        few_(block.tile().unpacking(tiling.target)),
        batch_(joined(block.batch(), matrix)),
        matrix_(flatten(matrix, plan_.matrices)),
        unit_(is_scaled() ? factors.block() / b_.format().interleave
                          : b_.format().steps_in_round()),
        row_(counter("row", plan_.m)),
        step_in_unit_(unit_ == 1 ? 0 : counter("step", unit_)),
        prefetches_weights_(choose_flag(tiling.knobs, "fetch_weights",
                                        weights_need_prefetch(plan_, tiling.target))),
        prefetches_rows_(epilogue.write && choose_flag(tiling.knobs, "fetch_rows",
                                                       !proved(plan_.m <= kMostUnfetchedRows))) {
    const Expr unit = counter("k", plan_.k / unit_);
    const Index line = joined(batch_, {row_});
    Exprs exprs{step_of(factors.left, line, unit * unit_ + step_in_unit_), unit};
    if (is_scaled()) exprs = joined(exprs, factors.of_left_block(joined(line, {unit})));
    k_loops_ = split_and_coalesce({{unit}, exprs});
  }

  void write() {
    const auto in_place = [&] {
      for_spans(kKc, [&](const Span& span) { multiply(span, block_.tile(), in_panels(), false); });
    };
    const auto unpacked = [&] {
      for_spans(kKc, [&](const Span& span) { multiply(span, block_.tile(), unpack(span), false); });
    };
    // A single tile reads B once, so KC is needed only to keep the order of float sums that have no
    // scaled blocks.
    const auto in_registers = [&] {
      for_spans(is_scaled() ? INT32_MAX : kKc,
                [&](const Span& span) { multiply(span, few_, in_panels(), true); });
    };
    const Expr rows = plan_.group ? block_.rows() : plan_.m;
    if (b_.format().codes != nullptr) {
      w_.branch(rows <= few_.mr, in_registers, unpacked);
    } else if (is_half(b_.step(in_b(0, 0, 0)).type()) && proved(rows > kMostWideningRows)) {
      unpacked();
    } else {
      in_place();
    }
    w_.branch(eq(plan_.k, 0), [&] {
      block_.clear(matrix_, 0, block_.rows());
      if (epilogue_.write) epilogue_.write(0, block_.rows());
    });
  }

 private:
  /// The expressions of `k_loops_`. The last may be several.
  enum KExpr : uint8_t { kStepOfA, kUnit, kOfBlockOfA };

  using ReadB = std::function<Expr(const Expr& step, int64_t panel, const Expr& lane)>;

  /// One KC: the steps [start, start + length) of K.
  struct Span {
    Shape loops;  ///< The loops over the span's units.
    /// The expressions of `k_loops_`, at an index whose first entries are for `loops`.
    std::function<Exprs(const Index&)> at;
    Expr start, length;
    Expr is_first, is_last;
    bool is_one_sum;  ///< Whether the microkernel's sums are the totals.
  };

  bool is_scaled() const { return factors_.block() != 0; }

  void for_spans(int64_t kc, const std::function<void(const Span&)>& body) {
    const KBlocks blocks(k_loops_.extents(), unit_, kc);
    w_.loops(blocks.outer(), [&](const Index& which) {
      const Span span = span_of(blocks, which);
      if (prefetches_weights_) prefetch_scales(span);
      body(span);
    });
  }

  ReadB in_panels() const {
    return [this](const Expr& step, int64_t panel, const Expr& lane) {
      return b_.step(in_b(panel, lane, step));
    };
  }

  Span span_of(const KBlocks& blocks, const Index& which) const {
    const Shape loops = blocks.inner(which);
    const auto at = [=, this](const Index& i) {
      return k_loops_.at(blocks.position(which, part(i, 0, std::ssize(loops))));
    };
    const Expr count = element_count(blocks.outer()), number = flatten(which, blocks.outer());
    return {.loops = loops,
            .at = at,
            .start = at(Index(loops.size()))[kUnit] * unit_,
            .length = element_count(loops) * unit_,
            .is_first = adds_ ? Expr(false) : eq(number, 0),
            .is_last = eq(number, count - 1),
            .is_one_sum = !adds_ && count.is(1) && (!is_scaled() || element_count(loops).is(1))};
  }

  /// The loops over the steps of a unit, of which the last is unrolled. When B is being unpacked,
  /// the loops are over its groups, the rounds in a group, and the steps in a round.
  Shape loops_in_unit(bool unpacks) const {
    if (!is_scaled()) return {unit_};
    if (!unpacks) return {unit_, 1};
    const NumberFormat& format = b_.format();
    const int64_t group = b_.encoding().has_groups ? b_.encoding().group() : factors_.block();
    return {factors_.block() / group, group / format.elements_in_round(), format.steps_in_round()};
  }

  Index in_b(int64_t panel, const Expr& lane, const Expr& position) const {
    return joined(batch_, {b_.line_in_panel(block_.panel(panel), lane), position});
  }

  ReadB unpack(const Span& span) {
    const Tile& tile = block_.tile();
    const Array steps = w_.allocate("unpacked", widened(b_.step(in_b(0, 0, 0)).type()),
                                    std::max(kKc, unit_) * tile.nr());
    ReadB place = [=](const Expr& step, int64_t panel, const Expr& lane) {
      return steps[(step - span.start) * tile.nr() + panel * kPanelWidth + lane];
    };
    const Shape inside = loops_in_unit(/*unpacks=*/true);
    w_.vector(kPanelWidth, kPanelWidth, [&](const Expr& lane) {
      w_.loops(joined(span.loops, without(inside, std::ssize(inside) - 1)), [&](const Index& i) {
        for (const int64_t last : sequence(0, constant(inside.back()))) {
          const Expr step = span.at(i)[kUnit] * unit_ +
                            flatten(joined(part(i, std::ssize(span.loops)), {last}), inside);
          for (const int64_t panel : sequence(0, tile.panels)) {
            w_.store(place(step, panel, lane), widen(b_.step(in_b(panel, lane, step))));
          }
        }
      });
    });
    return place;
  }

  void multiply(const Span& span, const Tile& tile, const ReadB& read_b, bool unpacks) {
    const Shape inside = loops_in_unit(unpacks);
    const auto in_unit = [&](const Index& i) {
      return flatten(part(i, std::ssize(span.loops)), inside);
    };
    const auto step = [&](const Index& i) { return span.at(i)[kUnit] * unit_ + in_unit(i); };
    const auto a = [&](const Expr& row, const Index& i) {
      ExprMap here{{row_, block_.first_row() + row}};
      if (unit_ > 1) here.emplace(step_in_unit_, in_unit(i));
      return substitute(span.at(i)[kStepOfA], here);
    };
    const auto prologue = [&](const Expr& first_row, const Expr& rows) {
      w_.branch(span.is_first && !span.is_one_sum, [&] { block_.clear(matrix_, first_row, rows); });
    };
    const auto epilogue = [&](const Expr& first_row, const Expr& rows) {
      if (epilogue_.write) w_.branch(span.is_last, [&] { epilogue_.write(first_row, rows); });
    };
    write_tiles(
        w_, tile,
        {.dtype = factors_.accumulator(),
         .dot = factors_.dot(),
         .m = block_.rows(),
         .remainder_hint = block_.remainder_hint(),
         .blocks = is_scaled() ? span.loops : Shape(),
         .k = is_scaled() ? without(inside, std::ssize(inside) - 1) : span.loops,
         .steps = constant(inside.back()),
         .a = a,
         .b = [&](const Index& i, int64_t p, const Expr& lane) { return read_b(step(i), p, lane); },
         .store = std::bind_front(&GemmWriter::add_to_total, this, span),
         .start = std::bind_front(&GemmWriter::start_of_sum, this, span),
         .prefetch =
             [&](const Expr& first_row, const Index& i, int64_t steps) {
               const Expr in_span = step(i) - span.start;
               if (prefetches_weights_) {
                 for (const Part plane : b_.encoding().planes()) {
                   prefetch_weights(plane, span, tile, first_row / tile.mr, in_span, steps);
                 }
               }
               if (prefetches_rows_ && !unpacks && steps > 1) {
                 prefetch_rows(span, tile, first_row, in_span, steps);
               }
             },
         .prologue = prologue,
         .epilogue = epilogue});
  }

  /// Where B's scale and sum are for one of its blocks.
  Index block_in_b(const Span& span, const Expr& column, const Index& block) const {
    return in_b(constant(column / kPanelWidth), column % kPanelWidth, span.at(block)[kUnit]);
  }

  Expr start_of_sum(const Span& span, const Expr& column, const Index& block) const {
    return is_scaled() ? factors_.start_of_sum(block_in_b(span, column, block)) : 0;
  }

  void add_to_total(const Span& span, const Expr& row, const Expr& column, Expr sum,
                    const Index& block) {
    if (is_scaled()) {
      const Exprs of_a = mapped(part(span.at(block), kOfBlockOfA), [&](const Expr& x) {
        return substitute(x, {{row_, block_.first_row() + row}});
      });
      sum = factors_.scaled(sum, of_a, block_in_b(span, column, block));
    }
    const Expr total = block_.total(matrix_, row, column);
    w_.store(total, span.is_one_sum ? sum : combine(Combiner::Sum, total, sum));
  }

  /// Spreads the prefetches for the tile's epilogue over its steps: one row in each period.
  void prefetch_rows(const Span& span, const Tile& tile, const Expr& first_row, const Expr& step,
                     int64_t steps) {
    const int64_t steps_for_row = std::max(guess(span.length, 0) / tile.mr, steps);
    const auto period = static_cast<int64_t>(std::bit_floor<uint64_t>(steps_for_row));
    w_.branch(span.is_last && step % period < steps,
              [&] { prefetch_row(first_row + step / period); });
  }

  /// Weights come from main memory. While the tiles work through one KC of a panel, each step of
  /// each tile moves a pointer through the next KC, so that it arrives at an even pace.
  void prefetch_weights(Part plane, const Span& span, const Tile& tile, const Expr& which,
                        const Expr& step, int64_t steps) {
    const int64_t in_word = b_.encoding().span_of(plane) / b_.format().interleave;
    const Expr tiles = max(ceil_div(block_.rows(), tile.mr), 1);
    const Expr pace = ceil_div(kPanelWidth / in_word, tiles);  // In words for each step.
    // After the last KC come the panels of the next task, or those of the next matrix.
    const Expr panels_to_next = plan_.matrices.empty() ? tile.panels : block_.panel_count();
    const Expr jump = select(span.start + span.length < plan_.k, 0, (panels_to_next - 1) * plan_.k);
    const Expr ahead =
        (span.length + jump) * (kPanelWidth / in_word) + (which * span.length + step) * pace;
    const auto prefetch_steps = [&](int64_t first, int64_t end) {
      for (const int64_t panel : sequence(0, tile.panels)) {
        for (int64_t i = first; i < end; i += in_word) {
          w_.prefetch(b_.read(plane, in_b(panel, 0, span.start / in_word)), ahead + i * pace);
        }
      }
    };
    prefetch_steps(0, 1);
    // With at least as many tiles as one unrolled iteration has words, the iteration moves the
    // pointer by at most one cache line, so the prefetch above is enough.
    const int64_t few_rows = (steps / in_word - 1) * tile.mr;
    const bool has_many_rows = !plan_.group && proved(plan_.m > kUnrolledSteps * few_rows);
    if (few_rows <= 0 || has_many_rows) return;
    w_.branch(block_.rows() <= few_rows, [&] { prefetch_steps(in_word, steps); });
  }

  /// B's scales and its other parts are small, so those for this KC of the next task's panels are
  /// prefetched all at once.
  void prefetch_scales(const Span& span) {
    if (!is_scaled()) return;
    const int64_t panels = block_.tile().panels;
    w_.loop("k", span.length / unit_, [&](const Expr& block) {
      const Expr k = (span.start + block * unit_) * b_.format().interleave;
      for (const int64_t panel : sequence(panels, 2 * panels)) {
        const Index at = joined(batch_, {(block_.panel(0) + panel) * kPanelWidth, k});
        for (const Part which : b_.encoding().parts()) {
          if (!contains(b_.encoding().planes(), which)) w_.prefetch(b_.entry(which, at));
        }
      }
    });
  }

  /// The epilogue's rows lie far apart, in an order that the hardware prefetcher does not predict.
  void prefetch_row(const Expr& row) {
    const Expr column = counter("column", plan_.n);
    for (const Expr& element : epilogue_.accesses(row_, column)) {
      const Expr& offset = element.arg(1);
      const std::optional<Expr> stride = stride_along(offset, row_);
      const bool is_row = stride && !stride->is(0) && stride_along(offset, column) == Expr(1);
      if (!is_row || !nodes_of(offset, Kind::Load).empty()) continue;
      for (const int64_t panel : sequence(0, block_.tile().panels)) {
        const Index at{block_.first_row() + row, (block_.panel(0) + panel) * kPanelWidth};
        w_.prefetch(substitute(element, {row_, column}, at));
      }
    }
  }

  Writer& w_;
  const Factors& factors_;
  const Encoded& b_;
  const ResultBlock& block_;
  const ResultBlock::Plan& plan_;
  const RowEpilogue& epilogue_;
  bool adds_;
  Tile few_;  ///< For so few rows that B is unpacked in registers.
  Index batch_;
  Expr matrix_;
  int64_t unit_;             ///< The steps of a scaled block, or else of one of B's rounds.
  Expr row_, step_in_unit_;  ///< Placeholders, for which actual indices are substituted.
  bool prefetches_weights_, prefetches_rows_;
  Axes k_loops_;
};

}  // namespace

void write_gemm(const Tiling& tiling, const Factors& factors, const ResultBlock& block,
                const RowEpilogue& epilogue) {
  tiling.w.loops(block.plan().matrices, [&](const Index& matrix) {
    const std::vector<Factors> products = factors.products();
    for (const Factors& each : products) {
      GemmWriter(tiling, each, block, &each == &products.back() ? epilogue : RowEpilogue(), matrix,
                 &each != products.data())
          .write();
    }
  });
}

void write_tiled(const Contraction& op, const Tiling& tiling) {
  const Factors factors(op, tiling.in);
  ResultBlock::Plan plan{.dtype = factors.result,
                         .batches = factors.batch,
                         .matrices = {},
                         .m = factors.left.lines(),
                         .k = factors.left.steps(),
                         .n = op.columns,
                         .mc = kMc,
                         .dot = factors.dot(),
                         .width = tiling.epilogue.block()};
  if (const std::optional<Tensor>& ends = factors.ends) {
    plan.group = [&](const Index& batch) {
      return GroupedMatmul::rows_of(*ends, batch[0], factors.left.lines());
    };
  }
  const ResultBlock::Body in_vectors = [&](const ResultBlock& block) {
    write_gemm(tiling, factors, block, block.plain_epilogue(tiling.epilogue));
  };
  const DotInstruction* instruction = amx_instruction(factors, tiling.target);
  if (instruction == nullptr) return ResultBlock::for_each(tiling, plan, in_vectors);
  const ResultBlock::Method on_amx = amx_method(tiling, factors, *instruction, plan);
  // Vectors keep up with memory for a few rows, as in decoding, and AMX does not quite. But only
  // integers give the same bits either way.
  if (!factors.right.format().is_integer()) {
    return ResultBlock::for_each(tiling, on_amx.plan, on_amx.body);
  }
  const int64_t few =
      factors.right.format().codes == nullptr ? kMostStreamingRows : Tile::kMostUnpackingRows;
  const Expr has_few_rows = plan.m <= few * (plan.group ? element_count(plan.batches) : 1);
  if (!plan.group) plan.m = min(plan.m, few);
  ResultBlock::for_each(tiling, has_few_rows, {plan, in_vectors}, on_amx);
}

}  // namespace flambeau
