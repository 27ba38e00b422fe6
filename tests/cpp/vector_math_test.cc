#include <bit>
#include <cmath>
#include <random>

#include "abi/math_library.h"
#include "support.h"

namespace flambeau {
namespace {

template <class T>
using Bits = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;

/// Special values in every pairing, then any bits, and then numbers of ordinary sizes.
template <class T>
std::vector<T> samples(bool is_second) {
  const std::vector<T> special{0, -T{0}, INFINITY, -INFINITY, NAN, 1, -1, 2, -2, 3, -3, 0.5, 10};
  std::vector<T> x;
  for (const T a : special) {
    for (const T b : special) x.push_back(is_second ? b : a);
  }
  std::mt19937_64 random(is_second ? 2 : 1);
  for (int i = 0; i < 50000; ++i) x.push_back(std::bit_cast<T>(static_cast<Bits<T>>(random())));
  for (int i = 0; i < 150000; ++i) {
    const T unit = std::uniform_real_distribution<T>(-1, 1)(random);
    x.push_back(std::ldexp(unit, i % 2 == 0 ? i % 7 : i % 31 - 10));
  }
  return x;
}

template <class T>
std::vector<T> computed(const std::string& name, std::vector<T> x, std::vector<T> y) {
  const DType dtype = sizeof(T) == 4 ? DType::F32 : DType::F64;
  Session session(compile_text(cat(
      "symbol n: index in 0..inf input \"x\" %x: ", dtype, "[n] input \"y\" %y: ", dtype,
      "[n] main { %z = map(%x, %y) {shape = [n], body = ", name,
      find_math_function(name)->arity == 1 ? "(a0[i0])" : "(a0[i0], a1[i0])", "} return (%z) }")));
  const auto results =
      session.run({{{x.data(), dtype, {std::ssize(x)}}, {y.data(), dtype, {std::ssize(y)}}}});
  results[0].view().copy_to(x.data());
  return x;
}

/// Holds our value against the C library's.
template <class T>
void sweep(const std::string& name, const std::function<bool(T, T)>& is_close) {
  const std::vector<T> x = samples<T>(false), y = samples<T>(true), ours = computed(name, x, y);
  const MathFunction& exact = *find_math_function(name);
  for (size_t i = 0; i < x.size(); ++i) {
    const auto expected = static_cast<T>(exact.call(x[i], y[i]));
    ASSERT_TRUE(std::isnan(expected) ? std::isnan(ours[i]) : is_close(ours[i], expected))
        << std::setprecision(17) << name << " at " << x[i] << ", " << y[i] << ": " << ours[i]
        << ", not " << expected;
  }
}

template <class T>
bool is_within(int units, T ours, T exact) {
  return std::signbit(ours) == std::signbit(exact) &&
         std::abs(std::bit_cast<Bits<T>>(ours) - std::bit_cast<Bits<T>>(exact)) <= units;
}

template <class T>
class VectorMath : public testing::Test {};
using Floats = testing::Types<float, double>;
TYPED_TEST_SUITE(VectorMath, Floats, );

TYPED_TEST(VectorMath, IsWithinAFewUnitsInTheLastPlace) {
  using T = TypeParam;
  const auto check = [](int units, const std::vector<std::string>& names) {
    for (const std::string& name : names) sweep<T>(name, std::bind_front(is_within<T>, units));
  };
  check(0, {"fmod", "logb"});
  check(2, {"log10", "pow", "hypot"});
  check(3, {"exp", "exp2", "expm1", "log", "log2", "log1p", "erf", "tanh", "sin", "cos"});
  check(4, {"sinh", "cosh", "asinh", "acosh", "atanh", "tan", "asin", "acos", "atan", "atan2",
            "lgamma", "erfinv"});
  check(6, {"erfc"});
  sweep<T>("expit", [](T ours, T exact) {
    return is_within(3, ours, exact) || (ours == 0 && !std::isnormal(exact));
  });
}

TYPED_TEST(VectorMath, TheNormalDistributionIsCloseAndNeverNegative) {
  using T = TypeParam;
  sweep<T>("ndtr", [](T ours, T exact) {
    return std::abs(ours - exact) <= (sizeof(T) == 4 ? 2.5e-7 : 1e-15) && ours >= 0;
  });
}

TEST(Polygamma, OfAKnownOrderIsWithinAFewUnits) {
  const std::vector<float> x = samples<float>(false);
  for (const int order : {1, 2, 6}) {
    Session session(
        compile_text(cat("symbol n: index in 0..inf input \"x\" %x: f32[n] main { %z = map(%x) "
                         "{shape = [n], body = polygamma(f32(",
                         order, ".0), a0[i0])} return (%z) }")));
    std::vector<float> given =
        mapped(x, [&](float each) { return order == 1 ? std::fmod(each, 1e3F) : std::abs(each); });
    const std::vector<float> ours =
        floats_of(session.run({{{given.data(), DType::F32, {std::ssize(x)}}}})[0]);
    for (size_t i = 0; i < x.size(); ++i) {
      const auto exact = static_cast<float>(find_math_function("polygamma")->call(order, given[i]));
      ASSERT_TRUE(std::isnan(exact) ? std::isnan(ours[i]) : is_within(2, ours[i], exact))
          << order << " at " << given[i] << ": " << ours[i] << ", not " << exact;
    }
  }
}

TYPED_TEST(VectorMath, WholePowersAndTheirLogarithmsAreExact) {
  using T = TypeParam;
  for (int base = 2; base < 12; base += base == 2 ? 1 : 7) {
    std::vector<T> exponents{0}, powers{1};
    while (powers.back() * base < std::ldexp(1, std::numeric_limits<T>::digits)) {
      exponents.push_back(exponents.back() + 1);
      powers.push_back(powers.back() * base);
    }
    EXPECT_EQ(computed("pow", std::vector<T>(powers.size(), base), exponents), powers);
    if (base != 3) EXPECT_EQ(computed(cat("log", base), powers, powers), exponents);
  }
}

}  // namespace
}  // namespace flambeau
