// The passes that suit any target.
#include "passes/passes.h"
#include "support.h"

namespace flambeau {
namespace {

TEST(CseAndDce, MergesTwinsAndDropsWhatIsUnused) {
  expect_pass(cse_and_dce, R"(
    constant "unused" %c: f32[1] = [1.0]
    input "x" %x: f32[4]
    main {
      %a = softmax(%x)
      %b = softmax(%x)
      %dead = copy(%c)
      return (%a, %b)
    })",
              R"(
    input "x" %x: f32[4]
    main {
      %a = softmax(%x)
      return (%a, %a)
    })");
}

TEST(CseAndDce, KeepsAssertionsAndWhatTheyRead) {
  constexpr std::string_view kText = R"(
    symbol u: index in 0..inf
    input "x" %x: i64[]
    main {
      item(%x) {symbol = u}
      assert() {condition = u < 3, message = "too large"}
      return (%x)
    })";
  expect_pass(cse_and_dce, kText, kText);
}

TEST(DeferWidening, LeavesAWeightHalfForItsMatmulAndItsLookup) {
  const std::string head = R"(
    constant "w" %w: bf16[8, 4]
    input "x" %x: f32[2, 8])";
  expect_pass(defer_widening, head + R"(
    main {
      %wide = map(%w) {shape = [8, 4], body = f32(a0[i0, i1])}
      %y = matmul(%x, %wide)
      %row = map(%wide) {shape = [4], body = a0[3, i0]}
      return (%y, %row)
    })",
              head + R"(
    main {
      %y = matmul(%x, %w)
      %half = map(%w) {shape = [4], body = a0[3, i0]}
      %row = map(%half) {shape = [4], body = f32(a0[i0])}
      return (%y, %row)
    })");
}

TEST(FoldConstants, MovesConstantWorkButNotABroadcast) {
  expect_pass(fold_constants, R"(
    constant "w" %w: f32[4]
    main {
      %soft = softmax(%w)
      %wide = map(%soft) {shape = [999, 4], body = a0[i1]}
      return (%wide)
    })",
              R"(
    constant "w" %w: f32[4]
    prepare {
      %soft = softmax(%w)
      return (%soft)
    }
    main {
      %wide = map(%soft) {shape = [999, 4], body = a0[i1]}
      return (%wide)
    })");
}

TEST(MoveSlicesUpstream, MultipliesOnlyTheRowThatIsRead) {
  const std::string head = R"(input "x" %x: f32[64, 8] input "w" %w: f32[8, 4]
    main {)";
  expect_pass(move_slices_upstream, head + R"(
      %p = matmul(%x, %w)
      %y = map(%p) {shape = [4], body = a0[63, i0]}
      return (%y)
    })",
              head + R"(
      %2 = map(%x) {shape = [1, 8], body = a0[63, i1]}
      %3 = matmul(%2, %w)
      %4 = map(%3) {shape = [4], body = a0[0, i0]}
      return (%4)
    })");
}

TEST(FoldBatchNorms, ScalesTheFilters) {
  const std::string head = R"(
    constant "w" %w: f32[4, 2, 3]
    constant "scale" %scale: f32[4]
    constant "shift" %shift: f32[4]
    input "x" %x: f32[1, 2, 9]
    main {)";
  expect_pass(fold_batch_norms, head + R"(
      %y = conv(%x, %w) {strides = [1], padding = [0], dilations = [1]}
      %z = channel_affine(%y, %scale, %shift)
      return (%z)
    })",
              head + R"(
      %scaled = map(%w, %scale) {shape = [4, 2, 3], body = a0[i0, i1, i2] * a1[i0]}
      %z = conv(%x, %scaled, %shift) {strides = [1], padding = [0], dilations = [1]}
      return (%z)
    })");
}

TEST(MergeProjections, MergesThoseThatHaveNoEpilogueButABias) {
  const std::string head = R"(
    constant "q" %q: f32[4, 8] constant "k" %k: f32[8, 2] constant "g" %g: f32[8, 3]
    constant "b" %b: f32[4] input "x" %x: f32[5, 8] main {)";
  const std::string gate = R"(
      %gate = matmul(%x, %g)
      %e = map(%gate) {shape = [5, 3], body = exp(a0[i0, i1])}
      return (%qt, %kt, %e) })";
  expect_pass([](Module m) { return merge_projections(std::move(m)); }, head + R"(
      %y = matmul(%x, %q) {transposed = true}
      %z = map(%y, %b) {shape = [5, 4], body = a0[i0, i1] + a1[i1]}
      %qt = map(%z) {shape = [4, 5], body = a0[i1, i0]}
      %w = matmul(%x, %k)
      %kt = map(%w) {shape = [2, 5], body = a0[i1, i0]})" + gate,
              head + R"(
      %w = map(%q, %k) {shape = [6, 8], body = guard(i0 < 4, a0[i0, i1], a1[i1, i0 - 4])}
      %y = matmul(%x, %w) {transposed = true}
      %c = map(%b) {shape = [6], body = guard(i0 < 4, a0[i0], f32(-0.0))}
      %d = copy(%c)
      %z = map(%y, %d) {shape = [5, 6], body = a0[i0, i1] + a1[i1]}
      %first = map(%z) {shape = [5, 4], body = a0[i0, i1]}
      %qt = map(%first) {shape = [4, 5], body = a0[i1, i0]}
      %second = map(%z) {shape = [5, 2], body = a0[i0, i1 + 4]}
      %kt = map(%second) {shape = [2, 5], body = a0[i1, i0]})" +
                  gate);
}

TEST(FindAttention, TakesTheScoresFormulaFromBetweenTheMatmuls) {
  const std::string head = R"(
    input "q" %q: f32[2, 3, 9, 4] input "k" %k: f32[2, 3, 7, 4] input "v" %v: f32[2, 3, 7, 5]
    main {)";
  expect_pass(find_attention, head + R"(
      %products = matmul(%q, %k) {transposed = true}
      %scores = map(%products) {shape = [2, 3, 9, 7], body = tanh(a0[i0, i1, i2, i3])}
      %weights = softmax(%scores) {axis = 3}
      %y = matmul(%weights, %v)
      return (%y)
    })",
              head + R"(
      %queries = map(%q) {shape = [2, 9, 3, 4], body = a0[i0, i2, i1, i3]}
      %keys = map(%k) {shape = [2, 7, 3, 4], body = a0[i0, i2, i1, i3]}
      %values = map(%v) {shape = [2, 7, 3, 5], body = a0[i0, i2, i1, i3]}
      %a = attention(%queries, %keys, %values) {scale = 1.0, formula = tanh(a0[])}
      %y = map(%a) {shape = [2, 3, 9, 5], body = a0[i0, i2, i1, i3]}
      return (%y)
    })");
}

TEST(FindDequantise, GivesALayerItsIntegersAndScales) {
  const std::string head =
      R"(constant "q" %q: i8[32, 16] constant "s" %s: f32[32] input "x" %x: f32[4, 16]
    main {)";
  expect_pass([](Module m) { return find_dequantise(std::move(m)); }, head + R"(
      %w = map(%q, %s) {shape = [32, 16], body = f32(a0[i0, i1]) * a1[i0]}
      %y = matmul(%x, %w) {transposed = true}
      return (%y)
    })",
              head + R"(
      %3 = map(%q) {shape = [32, 16], body = i8(i32(a0[i0, i1]))}
      %4 = map(%s) {shape = [32, 1], body = a0[i0]}
      %5 = dequantise(%3, %4) {encoding = i8_as_f32 rows by 16, axis = 1, depth = 16,
                               the_programs = true}
      %6 = matmul(%x, %5) {transposed = true}
      return (%6)
    })");
}

}  // namespace
}  // namespace flambeau
