#include <bit>
#include <cmath>

#include "abi/math_library.h"
#include "support.h"

namespace flambeau {
namespace {

/// Holds our value against the exact one, across all of float32.
void sweep(const std::string& name, const std::function<bool(float, float)>& is_close) {
  std::vector<float> x{0.0F, -0.0F, INFINITY, -INFINITY, 1, -1};
  for (uint64_t bits = 0; bits >> 32 == 0; bits += 9973) {
    x.push_back(std::bit_cast<float>(static_cast<uint32_t>(bits)));
  }
  Session session(compile_text(cat(
      "symbol n: index in 0..inf input \"x\" %x: f32[n] main { %y = map(%x) {shape = [n], body = ",
      name, "(a0[i0])} return (%y) }")));
  const std::vector<float> y = floats_of(session.run({{view_of(x, {std::ssize(x)})}})[0]);
  const MathFunction& exact = *find_math_function(name);
  for (size_t i = 0; i < x.size(); ++i) {
    const auto expected = static_cast<float>(exact.call(x[i], 0));
    ASSERT_TRUE(std::isnan(expected) ? std::isnan(y[i]) : is_close(y[i], expected))
        << name << " at " << x[i] << ": " << y[i] << ", not " << expected;
  }
}

bool within_three_units(float ours, float exact) {
  return std::abs(int64_t{std::bit_cast<int32_t>(ours)} - std::bit_cast<int32_t>(exact)) <= 3;
}

TEST(VectorMath, IsWithinThreeUnitsInTheLastPlace) {
  for (const char* name : {"exp", "log", "tanh", "erf"}) sweep(name, within_three_units);
  sweep("expit", [](float ours, float exact) {
    return within_three_units(ours, exact) || (ours == 0 && !std::isnormal(exact));
  });
}

TEST(VectorMath, TheNormalDistributionIsCloseAndNeverNegative) {
  sweep("ndtr",
        [](float ours, float exact) { return std::abs(ours - exact) <= 2.5e-7 && ours >= 0; });
}

}  // namespace
}  // namespace flambeau
