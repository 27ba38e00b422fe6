#include "support.h"

namespace flambeau {
namespace {

using testing::HasSubstr;

/// A module that applies one operator to inputs of these types.
std::string applying(const std::string& op, const std::vector<std::string>& types,
                     const std::string& fields) {
  const Ints positions = sequence(0, std::ssize(types));
  return cat("symbol c: index in 0..inf\n",
             join(positions, "",
                  [&](int64_t i) { return cat("input \"x", i, "\" %", i, ": ", types[i], "\n"); }),
             "main { %y = ", op, "(", join(positions, ", ", [](int64_t i) { return cat("%", i); }),
             ") {", fields, "} return (%y) }");
}

std::string complaint(const std::string& op, const std::vector<std::string>& types,
                      const std::string& fields) {
  return message_of([&] { parse_module(applying(op, types, fields)); });
}

const std::string kUsual = "groups = 2, channel_axis = 1, axes = [2, 3]";

TEST(GroupNorm, AcceptsSymbolicChannelsWithNoCheck) {
  const Module module = parse_module(
      applying("group_norm", {"f16[2, 4 * c, 5, 5]", "f16[4 * c]", "f16[4 * c]"}, kUsual));
  EXPECT_EQ(module.main.nodes.size(), 1);
  EXPECT_EQ(module.main.results[0].type(), module.main.params[0].type());
}

TEST(GroupNorm, AcceptsChannelsLast) {
  const Module module = parse_module(applying("group_norm", {"f32[2, 5, 6]", "f32[6]"},
                                              "groups = 3, channel_axis = 2, axes = [1]"));
  EXPECT_EQ(cat(module.main.results[0].type()), "f32[2, 5, 6]");
}

TEST(GroupNorm, ChecksUnknownChannelsOnEachCall) {
  Session session(compile_text(applying("group_norm", {"f32[1, c, 1, 1]"}, kUsual)));
  std::vector<float> data(3);
  EXPECT_THAT(message_of<InputError>([&] { session.run({{view_of(data, {1, 3, 1, 1})}}); }),
              HasSubstr("not divisible into 2 groups"));
}

TEST(GroupNorm, RejectsBadData) {
  EXPECT_THAT(complaint("group_norm", {"i32[2, 4, 5, 5]"}, kUsual), HasSubstr("floating"));
  EXPECT_THAT(complaint("group_norm", {"f32[2, 5, 5, 5]"}, kUsual),
              HasSubstr("5 channels are not divisible into 2 groups"));
  EXPECT_THAT(complaint("group_norm", {"f32[2, 4 * c + 1, 5, 5]"}, kUsual),
              HasSubstr("not divisible"));
}

TEST(GroupNorm, RejectsBadAxes) {
  EXPECT_THAT(complaint("group_norm", {"f32[2, 4, 5]"}, kUsual),
              HasSubstr("axis 3 is out of range"));
  EXPECT_THAT(complaint("group_norm", {"f32[2, 4, 5]"}, "axes = [2, 2]"),
              HasSubstr("axis 2 is repeated"));
  EXPECT_THAT(complaint("group_norm", {"f32[2, 4, 5]"}, "axes = [1, 2]"),
              HasSubstr("axis 1 is repeated"));
  EXPECT_THAT(complaint("group_norm", {"f32[2, 4, 5]"}, "channel_axis = 7"),
              HasSubstr("axis 7 is out of range"));
}

TEST(GroupNorm, RejectsABadScaleOrShift) {
  for (const std::string bad : {"f32[4, 1]", "f32[3]", "f16[4]"}) {
    EXPECT_THAT(complaint("group_norm", {"f32[2, 4, 5, 5]", bad}, kUsual),
                AllOf(HasSubstr("scale"), HasSubstr("f32[4]"), HasSubstr(bad)));
    EXPECT_THAT(complaint("group_norm", {"f32[2, 4, 5, 5]", "f32[4]", bad}, kUsual),
                HasSubstr("shift"));
  }
}

TEST(Contractions, RejectOperandsThatDoNotFit) {
  EXPECT_THAT(complaint("matmul", {"f32[2, 3]", "f32[4, 5]"}, ""), HasSubstr("f32[3, 5]"));
  const std::string geometry = "strides = [1], padding = [0], dilations = [1]";
  EXPECT_THAT(complaint("conv", {"f32[1, 4, 2]", "f32[8, 4, 3]"}, geometry),
              HasSubstr("window is larger"));
  EXPECT_THAT(complaint("attention", {"f32[1, 2, 3, 8]", "f32[1, 2, 2, 8]", "f32[1, 2, 2, 8]"},
                        "scale = 1.0"),
              HasSubstr("3 heads cannot share 2 keys"));
}

TEST(Fft, RejectsALengthThatItsRadicesDoNotMake) {
  const std::vector<std::string> types{"f32[1, 12, 3]", "f32[1, 12, 3]", "f32[2, 12]"};
  EXPECT_THAT(complaint("fft", types, "radices = [4, 5]"), HasSubstr("not a product"));
  EXPECT_THAT(complaint("fft", types, "radices = [6]"), HasSubstr("radix 6"));
  EXPECT_THAT(complaint("fft", types, "radices = [2, 3], kept = 13"), HasSubstr("keep 13 of 12"));
  EXPECT_THAT(complaint("fft", types, "radices = [2, 3], paired = true"), HasSubstr("f32[2, 24]"));
}

TEST(Factorisations, RejectWhatIsNoStackOfTheirMatrices) {
  EXPECT_THAT(complaint("cholesky", {"f32[2, 1, 3, 4]"}, ""), HasSubstr("f32[2, 1, 3, 3]"));
  EXPECT_THAT(complaint("cholesky", {"f32[2, 3, 4, 4]"}, ""), HasSubstr("parts"));
  EXPECT_THAT(complaint("triangular_solve", {"f32[2, 1, 3, 3]", "f32[2, 2, 3, 5]"}, ""),
              HasSubstr("f32[2, 2, 3, 3]"));
  EXPECT_THAT(complaint("diagonalise", {"f32[2, 1, 2, 4]"}, ""), HasSubstr("band"));
}

TEST(Map, NeverDropsAnImaginaryPart) {
  EXPECT_THAT(complaint("map", {"c64[3]"}, "shape = [3], body = f32(a0[i0])"),
              HasSubstr("expected real numbers"));
}

TEST(Map, RejectsAReadOutsideItsOperand) {
  EXPECT_THAT(complaint("map", {"f32[3]"}, "shape = [4], body = a0[i0]"),
              HasSubstr("reads outside f32[3]"));
}

}  // namespace
}  // namespace flambeau
