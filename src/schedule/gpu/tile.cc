#include "schedule/gpu/tile.h"

#include "expr/traverse.h"
#include "loops/reduction.h"

namespace flambeau::gpu {

bool lies_along_depth(const ReadElement& read) {
  constexpr int64_t kSample = 16;
  const Expr line = counter("line", kSample), k = counter("k", kSample), element = read(line, k);
  // Several elements of a packed operand share a word, which says nothing of the next word's place.
  const auto cost = [&](const Expr& along, const Expr& other) {
    return scattered_loads(substitute(element, {{other, 0}}), along);
  };
  return cost(k, line) <= cost(line, k);
}

TileShape TileShape::choose(const Target& target, DType factors, bool may_round) {
  constexpr int64_t kRows = 64, kWarps = 4;
  if ((is_half(factors) || may_round) &&
      target.find_dot({factors, factors, DotForm::Tile}) != nullptr) {
    return {factors, true, kRows, kWarps * kWarpLanes};
  }
  return {widened(factors), false, kRows, kBlockThreads};
}

Tile::Tile(const Context& context, const Expr& thread, const TileShape& shape)
    : w_(context.w),
      target_(context.target),
      thread_(thread),
      shape_(shape),
      fragment_rows_(shape.rows * shape.lanes_in_row() / shape.threads),
      lanes_(context, thread, shape.lanes_in_row()) {}

Fragment Tile::zeros(const std::string& name, int64_t columns) const {
  const int64_t own = columns / shape_.lanes_in_row();
  Fragment made{w_.allocate(name, shape_.sums(), fragment_rows_ * own), fragment_rows_, own};
  for_each(made,
           [&](const Expr& r, const Expr& c) { w_.store(made(r, c), cast(shape_.sums(), 0)); });
  return made;
}

void Tile::for_each(const Fragment& fragment,
                    const std::function<void(const Expr&, const Expr&)>& body) const {
  w_.loops({fragment.rows, fragment.columns}, [&](const Index& i) { body(i[0], i[1]); });
}

const Array& Tile::stage_memory(const std::string& name, DType type, int64_t count) {
  const std::pair key(name, count);
  if (!stages_.contains(key)) stages_.emplace(key, w_.shared(name, type, count));
  return stages_.at(key);
}

void Tile::for_each_piece(const TileOperand& operand, int64_t lines, const Range& stage,
                          int64_t least_depth,
                          const std::function<void(const Piece&)>& store) const {
  const bool along_depth = lies_along_depth(operand.read);
  const int64_t run =
      std::max<int64_t>(target_.vector_bytes / std::max<int64_t>(size_of(shape_.factors), 2), 1);
  const int64_t height = along_depth ? 1 : run, depth = along_depth ? run : least_depth;
  // Neighbouring threads read neighbouring memory, but must not all write to one bank.
  const bool is_depth_last = along_depth || shape_.on_tensor_cores;
  const Expr down = lines / height, across = stage.count / depth;
  w_.loop("j", ceil_div(down * across, shape_.threads), [&](const Expr& j) {
    const Expr number = j * shape_.threads + thread_;
    const Expr line = (is_depth_last ? number / across : number % down) * height;
    const Expr k = (is_depth_last ? number % across : number / down) * depth,
               first = stage.first + k;
    const DType type = operand.read(line, first).type();
    w_.branch(number < down * across, [&] {
      const Fragment piece{w_.allocate("piece", type, height * depth), height, depth};
      const auto fill = [&](const std::function<Expr(const Expr&, const Expr&)>& is_inside) {
        w_.loops({along_depth ? 1 : depth, run}, [&](const Index& i) {
          const Expr &l = i[along_depth ? 0 : 1], &d = i[along_depth ? 1 : 0];
          w_.store(piece(l, d),
                   guard(is_inside(l, d), operand.read(line + l, first + d), cast(type, 0)));
        });
      };
      const bool is_never_cut = (operand.lines % height).is(0) && (operand.depth % depth).is(0);
      w_.branch(
          line + height <= operand.lines && first + depth <= operand.depth,
          [&] { fill([](const Expr&, const Expr&) { return true; }); },
          [&] {
            fill([&](const Expr& l, const Expr& d) {
              return Expr(!is_never_cut) && line + l < operand.lines && first + d < operand.depth;
            });
          });
      store({line, k, piece});
    });
  });
}

}  // namespace flambeau::gpu
