// Each generator against the reference schedule, for the tiles of every target.
#include <cmath>
#include <random>

#include "expr/traverse.h"
#include "passes/passes.h"
#include "support.h"

namespace flambeau {
namespace {

struct Program {
  std::string name;
  std::vector<std::string> inputs;
  std::string body;  ///< Defines %y from %0, %1, ...

  int64_t constant_elements = 0;  ///< If set, %1 is a constant.

  /// A convolution's image cannot be empty, and a softmax over no keys is NaN.
  bool takes_no_rows() const {
    return body.find("conv(") == std::string::npos && body.find("formula") == std::string::npos;
  }

  std::string text() const {
    const auto input = [&](int64_t i) {
      const auto element = [](int64_t k) { return std::sin(k * k) / 8; };
      if (i == 1 && constant_elements != 0) {
        return cat("constant \"w\" %1: f32", inputs[i], " = [",
                   join(sequence(0, constant_elements), ", ", element), "]\n");
      }
      return cat("input \"x", i, "\" %", i, ": f32", inputs[i], "\n");
    };
    return cat("symbol n: index in 0..inf\n", join(sequence(0, std::ssize(inputs)), "", input),
               "main {", body, " return (%y) }");
  }
};

std::ostream& operator<<(std::ostream& out, const Program& program) { return out << program.name; }

std::string conv(const std::string& strides, const std::string& padding, int groups = 1,
                 const std::string& dilations = "1, 1") {
  return cat("%y = conv(%0, %1, %2) {strides = [", strides, "], padding = [", padding,
             "], dilations = [", dilations, "], groups = ", groups, "}");
}

const std::vector<Program> kPrograms{
    {"Pointwise",
     {"[n, 37]", "[37]"},
     "%y = map(%0, %1) {shape = [n, 37], body = tanh(a0[i0, i1]) * a1[i1]}"},
    {"Transpose", {"[n, 37]"}, "%y = map(%0) {shape = [37, n], body = a0[i1, i0]}"},
    {"Pairs",
     {"[n, 21, 2]", "[21]"},
     "%y = map(%0, %1) {shape = [n, 21, 2], body = select(i2 == 0, a1[i1], a0[i0, i1, 1 - i2])}"},
    {"Experts",
     {"[n, 140]", "[4, 140, 37]"},
     "%e = map() {shape = [4], body = i64(i0 / 2 * n / 3 + i0 / 3 * n / 7)}"
     "%y = grouped_matmul(%0, %1, %e)"},
    {"SoftmaxOfRows", {"[5, n]"}, "%y = softmax(%0) {axis = 1}"},
    {"SoftmaxOfColumns", {"[n, 41]"}, "%y = softmax(%0) {axis = 0}"},
    {"LayerNorm", {"[n, 70]", "[70]", "[70]"}, "%y = layer_norm(%0, %1, %2) {axes = [1]}"},
    {"GroupNorm", {"[2, 6, n, 3]", "[6]"}, "%y = group_norm(%0, %1) {groups = 3, axes = [2, 3]}"},
    {"LongSum",
     {"[n, 700]"},
     "%y = map(%0) {shape = [], body = sum(j < n, k < 700: a0[j, k] * a0[j, k]) / 99999.0}"},
    {"LongColumns",
     {"[400 * n, 3]"},
     "%y = map(%0) {shape = [3], body = maximum(k < 400 * n: a0[k, i0])}"},
    {"LongSoftmax", {"[2, 70001]"}, "%y = softmax(%0) {axis = 1, logarithm = true}"},
    {"Matmul", {"[n, 300]", "[300, 70]"}, "%y = matmul(%0, %1)"},
    {"ContractionOfUnpackedColumns",
     {"[n, 30]", "[30, 21]"},
     "%y = contraction(%0, %1) {columns = 21, right = full columns}"},
    {"MatmulOfAnySize", {"[2, 9, n]", "[2, n, n]"}, "%y = matmul(%0, %1) {transposed = true}"},
    {"Convolution", {"[1, 5, n, 9]", "[20, 5, 3, 3]", "[20]"}, conv("2, 1", "1, 2")},
    {"DeepConvolution", {"[1, 64, 17, 14]", "[48, 64, 3, 3]", "[48]"}, conv("1, 1", "1, 1")},
    {"WinogradOfFour",
     {"[1, 33, n, 13]", "[70, 33, 3, 3]", "[70]"},
     conv("1, 1", "1, 2"),
     70 * 33 * 9},
    {"WinogradOfTwo",
     {"[n, 64, 10, 6]", "[64, 64, 3, 3]", "[64]"},
     conv("1, 1", "1, 1"),
     64 * 64 * 9},
    {"WinogradWithDirectSquares",
     {"[1, 33, n, 13]", "[70, 33, 3, 3]"},
     R"(%x = map(%0) {shape = [1, 33, n, 13], body = a0[i0, i1, i2, i3] * f32(i2 % 11 < 8)}
        %y = conv(%x, %1) {strides = [1, 1], padding = [1, 2], dilations = [1, 1], groups = 1})",
     70 * 33 * 9},
    {"GroupedConvolution",
     {"[2, 6, n, 7]", "[8, 3, 1, 2]", "[8]"},
     conv("1, 1", "0, 0", 2, "1, 2")},
    {"DepthwiseConvolution", {"[1, 37, n, 9]", "[37, 1, 3, 3]", "[37]"}, conv("1, 2", "1, 1", 37)},
    {"ChannelMultiplier", {"[1, 19, n, 17]", "[38, 1, 7, 7]", "[38]"}, conv("2, 1", "3, 3", 19)},
    {"GroupsOfWholeVectors",
     {"[1, 18, n, 31]", "[48, 6, 3, 3]", "[48]"},
     conv("1, 1", "2, 2", 3, "1, 2")},
    {"FirstLayer", {"[2, 3, n, 33]", "[24, 3, 3, 5]", "[24]"}, conv("2, 2", "1, 2")},
    {"PoolOfAnImage",
     {"[n, 5, 31, 29]"},
     "%y = map(%0) {shape = [n, 5], body = sum(j < 31, k < 29: a0[i0, i1, j, k]) / 9.0}"},
    {"CausalAttention",
     {"[1, n, 4, 10]", "[1, n, 2, 10]", "[1, n, 2, 7]"},
     "%y = attention(%0, %1, %2) {scale = 0.3, causal = true}"},
    {"AttentionWithAFormula",
     {"[1, 19, 2, 8]", "[1, n, 2, 8]", "[1, n, 2, 8]", "[1, 2, 19, n]"},
     "%y = attention(%0, %1, %2, %3) {scale = 1.0, formula = tanh(a0[]) * a3[]}"},
    {"AttentionOverManyKeys",
     {"[2, 3, 4, 8]", "[2, 9 * n, 2, 8]", "[2, 9 * n, 2, 5]", "[2, 4, 3, 9 * n]"},
     R"(%mask = map(%3) {shape = [2, 4, 3, 9 * n], body = select(i3 < 300 * i2, a0[i0, i1, i2, i3], -inf)}
        %y = attention(%0, %1, %2, %mask) {scale = 0.5})"},
    {"RaggedAttention",
     {"[n, 4, 10]", "[n, 2, 10]", "[n, 2, 7]", "[4, 9]"},
     R"(%spans = map() {shape = [n, 2], body = i64((i0 / 37 + i1) * 37)}
        %y = ragged_attention(%0, %1, %2, %spans, %3) {scale = 0.3})"},
    {"CausalRaggedAttention",
     {"[n, 2, 8]", "[n, 2, 8]", "[n, 2, 8]"},
     R"(%spans = map() {shape = [n, 2], body = i64((i0 / 5 + i1) * 5)}
        %y = ragged_attention(%0, %1, %2, %spans) {scale = 0.3, causal = true})"},
    {"MaskedAttention",
     {"[2, 19, 1, 8]", "[2, n, 1, 8]", "[2, n, 1, 8]", "[2, 1, 19, n]"},
     "%y = attention(%0, %1, %2, %3) {scale = 0.5}"},
};

/// The numbers [first, end) of a seed. They are kept, since drawing takes longer than most kernels.
std::vector<float> random_numbers(int64_t seed, int64_t first, int64_t end) {
  static std::map<int64_t, std::pair<std::mt19937, std::vector<float>>> streams;
  auto& [random, drawn] = streams.try_emplace(seed, seed, 0).first->second;
  while (std::ssize(drawn) < end) {
    drawn.push_back(std::uniform_real_distribution<float>(-1, 1)(random));
  }
  return part(drawn, first, end);
}

std::vector<float> run(const std::shared_ptr<const Model>& model, const Program& program,
                       int64_t n) {
  int64_t used = 0;
  std::vector<std::vector<float>> data;
  const auto inputs = mapped(parse_module(program.text()).main.params, [&](const Value& param) {
    const int64_t first = std::exchange(used, used + guess(element_count(param.shape()), n));
    return view_of(data.emplace_back(random_numbers(n, first, used)),
                   mapped(param.shape(), [&](const Expr& size) { return guess(size, n); }));
  });
  return floats_of(Session(model).run(inputs)[0]);
}

class Schedule : public testing::TestWithParam<Program> {};

TEST_P(Schedule, AgreesWithTheReferenceAtAnyThreadCount) {
  const auto reference = compile_text(GetParam().text(), {.reference = true});
  for (const Target& target : tile_targets()) {
    const auto model = compile_text(GetParam().text(), {.targets = {target}}, 3);
    for (const int64_t n : {0, 1, 7, 50, GetParam().constant_elements == 0 ? 229 : 2}) {
      if (n == 0 && !GetParam().takes_no_rows()) continue;
      const std::vector<float> actual = run(model, GetParam(), n);
      EXPECT_THAT(actual,
                  testing::Pointwise(testing::FloatNear(1e-4), run(reference, GetParam(), n)))
          << target.vector_bytes << " bytes, n = " << n;
      for (const int threads : {1, 16}) {
        EXPECT_EQ(actual,
                  run(std::make_shared<const Model>(model->file(), threads), GetParam(), n));
      }
    }
  }
}

TEST_P(Schedule, OnAGpuAgreesWithTheReference) {
  const auto reference = compile_text(GetParam().text(), {.reference = true});
  const auto model = compile_text(GetParam().text(), {.targets = parse_targets("opencl")});
  for (const int64_t n : {1, 7, GetParam().constant_elements == 0 ? 229 : 2}) {
    EXPECT_THAT(run(model, GetParam(), n),
                testing::Pointwise(testing::FloatNear(1e-4), run(reference, GetParam(), n)))
        << "n = " << n;
  }
}

INSTANTIATE_TEST_SUITE_P(, Schedule, testing::ValuesIn(kPrograms),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace flambeau
