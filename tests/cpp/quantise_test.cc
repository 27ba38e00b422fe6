// Each pair of number formats, whatever instructions this processor has.
#include <cmath>
#include <random>

#include "passes/passes.h"
#include "support.h"

namespace flambeau {
namespace {

struct Formats {
  const char *activations, *weights;
  double error;  ///< The most that rounding adds to one layer, as a share of its norm.
  Rotation rotation = Rotation::None;

  QuantisePlan plan() const {
    const FormatPair pair{&number_format(activations), &number_format(weights), rotation};
    return {rotation == Rotation::Fine ? pair.storing(pair.weights->codes->name) : pair};
  }
};

std::ostream& operator<<(std::ostream& out, const Formats& formats) {
  return out << formats.activations << "_by_" << formats.weights;
}

struct Network {
  Ints input;  ///< Its first size is replaced by `n`.
  std::vector<Ints> weights;
  std::string body;  ///< Defines %y from %x, %w0, %w1, ...
};

std::vector<float> normal_numbers(const Ints& shape) {
  const int64_t count = std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
  std::mt19937 random(count);
  std::vector<float> values(count);
  std::ranges::generate(values, [&] { return std::normal_distribution<float>()(random); });
  return values;
}

Module module_of(const Network& network) {
  const auto weight = [&](int64_t i) {
    return cat("constant \"w", i, "\" %w", i, ": f32[", join(network.weights[i]), "] = [",
               join(normal_numbers(network.weights[i])), "]\n");
  };
  return parse_module(cat("symbol n: index in 0..inf\n",
                          join(sequence(0, std::ssize(network.weights)), "", weight),
                          "input \"x\" %x: f32[n, ", join(part(network.input, 1)), "] main {",
                          network.body, " return (%y) }"));
}

Bytes compiled(const Module& module, const CompileOptions& options) {
  OutputFile file;
  compile(module, options, file);
  return file.map();
}

std::vector<float> run_on(const Bytes& artifact, const Network& network, int64_t n,
                          int threads = 2) {
  std::vector<float> x = normal_numbers(network.input);
  Session session(std::make_shared<const Model>(artifact, threads));
  return floats_of(session.run({{view_of(x, with(network.input, 0, n))}})[0]);
}

Module quantised(Module module, const QuantisePlan& plan) {
  return lower_quantised(quantise_weights(std::move(module), plan), plan);
}

double error_of(const std::vector<float>& actual, const std::vector<float>& expected) {
  double distance = 0, norm = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    distance += std::pow(actual.at(i) - expected[i], 2);
    norm += std::pow(expected[i], 2);
  }
  return std::sqrt(distance / norm);
}

std::string convolution(const std::string& operands, int padding, int groups = 1) {
  return cat("conv(", operands, ") {strides = [1, 1], padding = [", padding, ", ", padding,
             "], dilations = [1, 1], groups = ", groups, "}");
}

const Network kMatmul{{37, 701}, {{70, 701}}, "%y = matmul(%x, %w0) {transposed = true}"};
const Network kGroupedConvolution{
    {3, 40, 5, 6}, {{48, 20, 3, 3}}, "%y = " + convolution("%x, %w0", 1, 2)};
/// A norm, a product and a depthwise convolution each quantise what they make.
const Network kChain{{3, 32, 5, 6},
                     {{144, 32, 1, 1}, {144, 1, 3, 3}, {160, 144, 1, 1}, {20, 160, 3, 3}},
                     cat("%a = layer_norm(%x) {axes = [1]} %b = ", convolution("%a, %w0", 0),
                         "%c = ", convolution("%b, %w1", 1, 144),
                         "%d = ", convolution("%c, %w2", 0), "%y = ", convolution("%d, %w3", 1))};

class Quantised : public testing::TestWithParam<Formats> {
 protected:
  /// A later layer may round another way than the reference, if its input differs in a last bit.
  static void check(const Network& network, const std::vector<Target>& targets, bool is_one_layer) {
    const Module plain = module_of(network), module = quantised(plain, GetParam().plan());
    const int64_t rows = network.input[0];
    const std::vector<float> expected =
        run_on(compiled(module, {.reference = true}), network, rows);
    EXPECT_LT(error_of(expected, run_on(compiled(plain, {}), network, rows)),
              GetParam().error * (is_one_layer ? 1 : 2));
    for (const Target& target : targets) {
      SCOPED_TRACE(cat(target.name, " with ", target.vector_registers, " registers"));
      const Bytes artifact = compiled(module, {.targets = {target}});
      const std::vector<float> actual = run_on(artifact, network, rows);
      EXPECT_LT(error_of(actual, expected), is_one_layer ? 1e-6 : GetParam().error / 4);
      if (target.is_gpu()) continue;
      for (const int threads : {1, 16}) EXPECT_EQ(actual, run_on(artifact, network, rows, threads));
      for (const int64_t n : {0, 1, 2}) {
        EXPECT_EQ(run_on(artifact, network, n), part(actual, 0, std::ssize(actual) / rows * n));
      }
    }
  }
};

TEST_P(Quantised, Matmul) { check(kMatmul, joined(tile_targets(), parse_targets("host")), true); }
TEST_P(Quantised, GroupedConvolution) {
  check(kGroupedConvolution, joined(parse_targets("host"), parse_targets("opencl")), true);
}
TEST_P(Quantised, Chain) { check(kChain, {tile_targets().back()}, false); }

TEST_P(Quantised, SurvivesPrinting) {
  const Module module = optimise(quantised(module_of(kChain), GetParam().plan()), {});
  EXPECT_EQ(print(parse_module(print(module))), print(module));
}

INSTANTIATE_TEST_SUITE_P(
    , Quantised,
    testing::Values(Formats{"i16x2", "i16x2", 2e-4}, Formats{"i16x2", "i8_as_i16x2", 7e-3},
                    Formats{"i16x2", "i4_as_i16x2", 1e-1},
                    Formats{"u8x4", "i8x4", 1.2e-2, Rotation::Coarse},
                    Formats{"u8x4", "i8x4_small_pairs", 1.5e-2, Rotation::Coarse},
                    Formats{"i8x4", "i8x4", 1.2e-2, Rotation::Coarse},
                    Formats{"i8x8", "i8x8", 1.2e-2, Rotation::Coarse},
                    Formats{"i16x2", "normal4_as_i16x2", 1e-1, Rotation::Fine},
                    Formats{"i16x2", "i6_as_i16x2", 3e-2, Rotation::Fine},
                    Formats{"u8x4", "normal4_as_i8x4_small_pairs", 1e-1, Rotation::Fine},
                    Formats{"u8x4", "i6_as_i8x4_small_pairs", 3e-2, Rotation::Fine},
                    Formats{"i8x4", "normal4_as_i8x4", 1e-1, Rotation::Fine},
                    Formats{"i8x8", "i6_as_i8x8", 3e-2, Rotation::Fine}),
    testing::PrintToStringParamName());

TEST(CompactWinograd, IsTheDirectConvolutionOfTheSameWeights) {
  const Network network{{2, 72, 15, 18}, {{40, 72, 3, 3}}, "%y = " + convolution("%x, %w0", 1)};
  const Module plain = module_of(network);
  for (const char* weights : {"i16x2", "i4_as_i16x2"}) {
    QuantisePlan plan = Formats{"i16x2", weights, 0}.plan();
    const std::vector<float> direct = run_on(compiled(quantised(plain, plan), {}), network, 2);
    plan.processor = parse_targets("aarch64")[0];  // It has no instruction for integers.
    const Module module = quantised(plain, plan);
    ASSERT_NE(print(module).find("compact_winograd_product"), std::string::npos);
    for (const Target& target : tile_targets()) {
      const Bytes artifact = compiled(module, {.targets = {target}});
      const std::vector<float> actual = run_on(artifact, network, 2);
      EXPECT_LT(error_of(actual, direct), 1e-4);
      EXPECT_EQ(run_on(artifact, network, 1, 16), part(actual, 0, std::ssize(actual) / 2));
    }
  }
}

TEST(FuseQuantisers, LeavesNoKernelThatOnlyQuantises) {
  const Module module = optimise(module_of(kChain), {.quantize = Quantisation::W8A8});
  int64_t quantisers = 0;
  for (const Node& kernel : module.main.nodes) {
    if (!kernel.is<Fused>() || !kernel.regions[0].nodes.back().is<Quantise>()) continue;
    ++quantisers;
    EXPECT_GT(kernel.regions[0].nodes.size(), 1) << print(kernel.regions[0]);
  }
  EXPECT_EQ(quantisers, 3);
}

// The row that docs/adding-an-operator.md adds.
TEST(NumberFormats, ANewOneIsOneRow) {
  static constexpr Codes kInt2{"i2", 2};
  NumberFormat format = number_format("i4_as_i16x2");
  format.codes = &kInt2;
  const Module plain = module_of(kMatmul);
  const Module module = quantised(plain, {FormatPair{&number_format("i16x2"), &format}});
  const std::vector<float> actual = run_on(compiled(module, {}), kMatmul, 9);
  EXPECT_LT(error_of(actual, run_on(compiled(module, {.reference = true}), kMatmul, 9)), 1e-6);
  EXPECT_LT(error_of(actual, run_on(compiled(plain, {}), kMatmul, 9)), 0.4);
}

}  // namespace
}  // namespace flambeau
