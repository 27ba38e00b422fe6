#include "schedule/cpu/amx.h"

#include <utility>

namespace flambeau {
namespace {

constexpr int64_t kRegisters = 8, kBytesInRow = 64;
/// The first register for each use.
constexpr int64_t kSums = 0, kLeft = 4, kRight = 6;

/// The address and the stride of 16 rows, from some element of row `first` on.
Exprs rows_from(const AmxSums::Rows& rows, int64_t first, int64_t column = 0) {
  const Expr start = rows(first);
  return {Array{start.arg(0), start.arg(1)}[column],
          (rows(first + 1).arg(1) - start.arg(1)) * size_of(start.type())};
}

}  // namespace

int64_t even_share(const Expr& n, int64_t most, int64_t unit) {
  const int64_t units = std::max<int64_t>(most / unit, 1);
  const Expr all = max(ceil_div(n, unit), 1);
  return (n.as_int() ? constant(ceil_div(all, ceil_div(all, units))) : units) * unit;
}

// The configuration is 64 bytes: the palette at 0, each register's bytes in a row as an int16 from
// 16 on, and each register's rows as a byte from 48 on. The other bytes must be zero.
void with_tile_registers(Writer& w, const Writer::Body& body) {
  constexpr int64_t kPalette = 1, kWidths = 16, kHeights = 48;
  const Array configuration = w.allocate("configuration", DType::U8, kBytesInRow);
  w.vector(kBytesInRow, kBytesInRow, [&](const Expr& i) {
    const Expr is_width = in_range(i - kWidths, 2 * kRegisters) && eq(i % 2, 0);
    const Expr shape =
        select(is_width, kBytesInRow, select(in_range(i - kHeights, kRegisters), kAmxRows, 0));
    w.store(configuration[i], cast(DType::U8, select(eq(i, 0), kPalette, shape)));
  });
  w.amx({"llvm.x86.ldtilecfg", {}, {configuration[0]}});
  body();
  w.amx({"llvm.x86.tilerelease"});
}

AmxSums::AmxSums(Writer& w, const DotInstruction& instruction, int64_t rows, int64_t panels)
    : w_(w), intrinsic_(instruction.intrinsic), down_(rows / kAmxRows), panels_(panels) {
  for (const int64_t i : sequence(0, down_ * panels_)) w_.amx({"llvm.x86.tilezero", {kSums + i}});
}

void AmxSums::add(const std::vector<Product>& products) const {
  std::array<Exprs, kRegisters> held;
  const auto load = [&](const char* intrinsic, int64_t number, const Exprs& memory) {
    if (std::exchange(held.at(number), memory) != memory) w_.amx({intrinsic, {number}, memory});
  };
  for (const Product& product : products) {
    for (const int64_t r : sequence(0, down_)) {
      load("llvm.x86.tileloadd64", kLeft + r, rows_from(product.a, r * kAmxRows));
      for (const int64_t p : sequence(0, panels_)) {
        // The hint keeps B from driving out of L1 the rows of A, which the next panels need again.
        load("llvm.x86.tileloaddt164", kRight + p, {product.b(p), kBytesInRow});
        w_.amx({intrinsic_, {kSums + r * panels_ + p, kLeft + r, kRight + p}});
      }
    }
  }
}

void AmxSums::store(const Rows& sums) const {
  for (const int64_t i : sequence(0, down_ * panels_)) {
    w_.amx({"llvm.x86.tilestored64",
            {kSums + i},
            rows_from(sums, i / panels_ * kAmxRows, i % panels_ * kPanelWidth)});
  }
}

void AmxSums::for_height(Writer& w, const Expr& count, const std::function<void(int64_t)>& body) {
  w.branch(count > kAmxRows, [&] { body(kMostRows); }, [&] { body(kAmxRows); });
}

}  // namespace flambeau
