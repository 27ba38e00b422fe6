#include "schedule/gpu/tile.h"

#include "loops/reduction.h"

namespace flambeau::gpu {

TileOperand TileOperand::in_order(Read read) {
  const Expr line = counter("line", kSide), k = counter("k", kSide), element = read(line, k);
  return {std::move(read), scattered_loads(element, k) <= scattered_loads(element, line)};
}

// Two spare elements put the threads of a warp in different banks, whichever way they write.
Tile::Stage::Stage(Writer& w, const std::string& name, DType dtype, int64_t lines)
    : pitch(lines * kSide + 2) {
  elements = w.shared(name, dtype, kSide * pitch);
}

Tile::Tile(Writer& w, Expr thread, DType dtype, int64_t rows, int64_t most_columns)
    : w_(w),
      thread_(std::move(thread)),
      dtype_(dtype),
      rows_(rows),
      left_(w, "left", dtype, rows),
      right_(w, "right", dtype, most_columns) {}

Fragment Tile::zeros(const std::string& name, int64_t columns) const {
  Fragment made{w_.allocate(name, dtype_, rows_ * columns), rows_, columns};
  for_each(made, [&](const Expr& r, const Expr& c) { w_.store(made(r, c), cast(dtype_, 0)); });
  return made;
}

void Tile::for_each(const Fragment& fragment,
                    const std::function<void(const Expr&, const Expr&)>& body) const {
  w_.loops({fragment.rows, fragment.columns}, [&](const Index& i) { body(i[0], i[1]); });
}

void Tile::fill(const Stage& stage, int64_t lines, const TileOperand& operand, const Expr& first,
                const Expr& depth) const {
  w_.loop("j", lines, [&](const Expr& j) {
    const Expr position = j * kBlockThreads + thread_;
    const Expr line = operand.along_depth ? row(j) : position % (lines * kSide);
    const Expr k = operand.along_depth ? column(0) : position / (lines * kSide);
    w_.store(stage(line, k),
             guard(first + k < depth, operand.read(line, first + k), cast(dtype_, 0)));
  });
}

// Each stage is summed apart, which keeps the chain of additions, and so its error, short.
void Tile::accumulate(const Fragment& sums, const Expr& depth, const TileOperand& left,
                      const TileOperand& right) const {
  w_.loop("stage", ceil_div(depth, kSide), [&](const Expr& stage) {
    fill(left_, sums.rows, left, stage * kSide, depth);
    fill(right_, sums.columns, right, stage * kSide, depth);
    w_.barrier();
    const Fragment partial = zeros("partial", sums.columns);
    w_.loop("k", kSide, [&](const Expr& k) {
      for_each(partial, [&](const Expr& r, const Expr& c) {
        const Expr a = left_(row(r), k), b = right_(column(c), k), sum = partial(r, c);
        w_.store(sum, is_float(dtype_) ? fma(a, b, sum) : a * b + sum);
      });
    });
    for_each(sums, [&](const Expr& r, const Expr& c) {
      w_.store(sums(r, c), sums(r, c) + partial(r, c));
    });
    w_.barrier();
  });
}

}  // namespace flambeau::gpu
