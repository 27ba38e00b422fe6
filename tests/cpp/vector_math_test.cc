#include <bit>
#include <cmath>

#include "base/math_library.h"
#include "support.h"

namespace flambeau {
namespace {

class VectorMath : public testing::TestWithParam<std::string> {};

TEST_P(VectorMath, IsWithinThreeUnitsInTheLastPlace) {
  std::vector<float> x{0.0F, -0.0F, INFINITY, -INFINITY, 1, -1};
  for (uint64_t bits = 0; bits >> 32 == 0; bits += 9973) {
    x.push_back(std::bit_cast<float>(static_cast<uint32_t>(bits)));
  }
  Session session(compile_text(cat(
      "symbol n: index in 0..inf input \"x\" %x: f32[n] main { %y = map(%x) {shape = [n], body = ",
      GetParam(), "(a0[i0])} return (%y) }")));
  const std::vector<float> y = floats_of(session.run({{view_of(x, {std::ssize(x)})}})[0]);
  const MathFunction& exact = *find_math_function(GetParam());
  for (size_t i = 0; i < x.size(); ++i) {
    const auto expected = static_cast<float>(exact.call(x[i], 0));
    const int64_t apart = int64_t{std::bit_cast<int32_t>(y[i])} - std::bit_cast<int32_t>(expected);
    ASSERT_TRUE(std::isnan(expected) ? std::isnan(y[i]) : std::abs(apart) <= 3)
        << "at " << x[i] << ": " << y[i] << ", not " << expected;
  }
}

INSTANTIATE_TEST_SUITE_P(, VectorMath, testing::Values("exp", "log", "tanh", "erf"));

}  // namespace
}  // namespace flambeau
