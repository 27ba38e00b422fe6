#include <gtest/gtest.h>
#include <rapidcheck.h>
#include <rapidcheck/detail/TestListenerAdapter.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "expr/traverse.h"

namespace flambeau {
namespace {

TEST(Simplifier, PutsSizesInOneForm) {
  const Expr n = symbol("n"), c = symbol("c");
  EXPECT_EQ((n + 1) * (n - 1), n * n - 1);
  EXPECT_EQ(4 * c / 2, 2 * c);
  EXPECT_EQ(4 * c % 2, Expr(0));
  EXPECT_EQ(n / 3 * 3 + n % 3, n);
  EXPECT_EQ(n / 2 / 4, n / 8);
}

TEST(Simplifier, UndoesAReshape) {
  const Expr n = symbol("n"), row = counter("row", symbol("m")), column = counter("column", n);
  EXPECT_EQ((row * n + column) / n, row);
  EXPECT_EQ((row * n + column) % n, column);
}

TEST(Simplifier, LeavesFloatsAlone) {
  const Expr x = variable("x", DType::F32);
  EXPECT_NE(x + 0, x);  // -0 + 0 is 0.
  EXPECT_NE((x * 0).kind(), Kind::Const);
  EXPECT_NE(eq(x, x).kind(), Kind::Const);
}

TEST(Simplifier, DefinesEveryIntegerOperation) {
  const Expr lowest = cast(DType::I32, INT32_MIN);
  EXPECT_EQ(lowest / -1, lowest);
  EXPECT_EQ((lowest / 0).as_int(), 0);
  EXPECT_EQ((lowest >> 99).as_int(), -1);
  EXPECT_EQ((cast(DType::U8, 200) + 100).as_int(), 44);
  EXPECT_THROW(variable("x", DType::F32) + variable("i", DType::I32), Error);
}

TEST(Prover, UsesRangesAndExtents) {
  const Expr n = symbol("n", {1, 512}), tile = counter("tile", n / 8), lane = counter("lane", 8);
  EXPECT_TRUE(proved(tile * 8 + lane < n));
  EXPECT_TRUE(proved(min(n, 4) <= n));
  EXPECT_TRUE(refuted(n > 512));
  EXPECT_FALSE(proved(n > 1) || refuted(n > 1));
}

/// An expression, and its value worked out with no simplifier.
struct Sample {
  Expr expr;
  int64_t value;
};

Sample random_index(const std::vector<Sample>& leaves, int depth) {
  const int choice = *rc::gen::resize(100, rc::gen::inRange(depth == 0 ? 7 : 0, 10));
  if (choice == 7) {
    const int64_t constant = *rc::gen::element<int64_t>(-3, 0, 1, 2, 3, 4, 6, 8, 16);
    return {constant, constant};
  }
  if (choice > 7) return leaves.at(*rc::gen::element(0, 1, 2, 3));
  const auto [a, x] = random_index(leaves, depth - 1);
  const auto [b, y] = random_index(leaves, depth - 1);
  RC_PRE(y != 0 || (choice != 3 && choice != 4));
  const std::array<Sample, 7> results{{{a + b, x + y},
                                       {a - b, x - y},
                                       {a * b, x * y},
                                       {a / b, floor_div(x, y)},
                                       {a % b, floor_mod(x, y)},
                                       {min(a, b), std::min(x, y)},
                                       {select(a < b, b, a), std::max(x, y)}}};
  return results.at(choice);
}

TEST(Simplifier, KeepsTheValueOfAnyIndex) {
  rc::detail::TestParams params;
  params.seed = 1;
  params.maxSuccess = 2000;
  rc::detail::TestListenerAdapter quiet;
  const auto property = [] {
    const Expr m = symbol("m"), n = symbol("n");
    const Exprs names{m, n, counter("i", m * n), counter("j", n)};
    const auto below = [](int64_t end) {
      return *rc::gen::resize(100, rc::gen::inRange<int64_t>(0, end));
    };
    const int64_t rows = 1 + below(9), columns = 1 + below(9);
    const std::vector<Sample> leaves{
        {m, rows}, {n, columns}, {names[2], below(rows * columns)}, {names[3], below(columns)}};
    const auto [expr, value] = random_index(leaves, 3);
    RC_LOG() << expr << " should be " << value << " at m = " << rows << ", n = " << columns;
    RC_ASSERT(substitute(expr, names, {rows, columns, leaves[2].value, leaves[3].value}).is(value));
  };
  const rc::detail::TestResult result =
      rc::detail::checkTestable(property, rc::detail::TestMetadata(), params, quiet);
  std::ostringstream report;
  rc::detail::printResultMessage(result, report);
  EXPECT_TRUE(result.is<rc::detail::SuccessResult>()) << report.str();
}

}  // namespace
}  // namespace flambeau
