// The passes that make kernels, and give their results memory.
#include "passes/bufferize.h"
#include "passes/passes.h"
#include "support.h"

namespace flambeau {
namespace {

Module fuse_freely(Module module) { return fuse(std::move(module)); }

TEST(HoistChecks, ChecksBeforeAnInputIsWritten) {
  const std::string head = R"(symbol u: index
    input "x" %x: f32[4] written input "at" %at: i64[1] input "v" %v: f32[1] input "n" %n: i64[]
    main {)";
  expect_pass(hoist_checks, head + R"(
      %y = scatter(%x, %at, %v)
      item(%n) {symbol = u}
      assert() {condition = u == 1, message = "one"}
      return (%y)
    })",
              head + R"(
      item(%n) {symbol = u}
      assert() {condition = u == 1, message = "one"}
      %4 = scatter(%x, %at, %v)
      return (%4)
    })");
}

TEST(OwnResults, CopiesAnInputThatIsReturned) {
  const std::string head = R"(input "x" %x: f32[4]
    main {)";
  expect_pass(own_results, head + R"(
      return (%x)
    })",
              head + R"(
      %1 = copy(%x)
      return (%1)
    })");
}

TEST(Fuse, JoinsAnEpilogueButStoresAHotOperand) {
  const std::string head = R"(input "x" %x: f32[5, 8] input "w" %w: f32[2, 8, 16] main {)";
  expect_pass(fuse_freely, head + R"(
      %e = map(%x) {shape = [5, 8], body = exp(a0[i0, i1])}
      %y = contraction(%e, %w) {columns = 20}
      %z = map(%y) {shape = [5, 20], body = abs(a0[i0, i1])}
      return (%z)
    })",
              head + R"(
      %e = fused(%x) do (%a: f32[5, 8]) {
        %b = map(%a) {shape = [5, 8], body = exp(a0[i0, i1])}
        return (%b)
      }
      %z = fused(%e, %w) do (%c: f32[5, 8], %d: f32[2, 8, 16]) {
        %f = contraction(%c, %d) {columns = 20}
        %g = map(%f) {shape = [5, 20], body = abs(a0[i0, i1])}
        return (%g)
      }
      return (%z)
    })");
}

TEST(FuseQuantisers, QuantisesInTheKernelThatMakesTheFloats) {
  const std::string head = R"(input "x" %x: f32[4, 64]
    main {)";
  expect_pass([](Module m) { return fuse_quantisers(fuse(std::move(m))); }, head + R"(
      %s = softmax(%x) {axis = 1}
      %q, %scales = quantise(%s) {format = i16x2, depth = 64, block = 64}
      return (%q, %scales)
    })",
              head + R"(
      %1, %2 = fused(%x) do (%3: f32[4, 64]) {
        %4 = softmax(%3) {axis = 1}
        %5, %6 = quantise(%4) {format = i16x2, depth = 64, block = 64}
        return (%5, %6)
      }
      return (%1, %2)
    })");
}

TEST(FuseConversions, GivesAKernelTheNarrowFormsOfItsResult) {
  const std::string head = R"(input "x" %x: f32[4, 64]
    main {)";
  expect_pass([](Module m) { return fuse_conversions(fuse(std::move(m))); }, head + R"(
      %s = softmax(%x) {axis = 1}
      %narrow = map(%s) {shape = [4, 64], body = bf16(a0[i0, i1])}
      %y = contraction(%narrow, %narrow) {columns = 4, right = full rows}
      return (%s, %y)
    })",
              head + R"(
      %1, %2 = fused(%x) do (%3: f32[4, 64]) {
        %4 = softmax(%3) {axis = 1}
        %5 = map(%4) {shape = [4, 64], body = bf16(a0[i0, i1])}
        return (%4, %5)
      }
      %6 = fused(%2) do (%7: bf16[4, 64]) {
        %8 = contraction(%7, %7) {columns = 4, right = full rows}
        return (%8)
      }
      return (%1, %6)
    })");
}

TEST(ChooseLayouts, KeepsChannelsLastBetweenConvolutions) {
  const Module module = parse_module(listing(parse_module(R"(
    constant "w" %w: f32[16, 16, 1, 1]
    input "x" %x: f32[1, 16, 5, 7]
    main {
      %a = conv(%x, %w) {strides = [1, 1], padding = [0, 0], dilations = [1, 1]}
      %b = map(%a) {shape = [1, 16, 5, 7], body = abs(a0[0, i1, i2, i3])}
      %c = conv(%b, %w) {strides = [1, 1], padding = [0, 0], dilations = [1, 1]}
      return (%c)
    })"),
                                             {}, Stage::Graph));
  // The first kernel transposes the input.
  EXPECT_THAT(mapped(module.main.nodes, [](const Node& node) { return cat(node.output().type()); }),
              testing::ElementsAre("f32[1, 35, 16]", "f32[1, 5, 7, 16]", "f32[1, 16, 5, 7]"));
}

TEST(ChooseLayouts, StoresATransposeAsItsOperandLies) {
  const std::string head = R"(input "x" %x: f32[2, 3]
    main {)";
  expect_pass([](Module m) { return choose_layouts(fuse_nothing(std::move(m))); }, head + R"(
      %t = map(%x) {shape = [3, 2], body = exp(a0[i1, i0])}
      %y = map(%t) {shape = [3, 2], body = abs(a0[i0, i1])}
      return (%y)
    })",
              head + R"(
      %1 = fused(%x) do (%2: f32[2, 3]) {
        %3 = map(%2) {shape = [3, 2], body = exp(a0[i1, i0])}
        %4 = map(%3) {shape = [2, 3], body = a0[i1, i0]}
        return (%4)
      }
      %5 = fused(%1) do (%6: f32[2, 3]) {
        %7 = map(%6) {shape = [3, 2], body = a0[i1, i0]}
        %8 = map(%7) {shape = [3, 2], body = abs(a0[i0, i1])}
        return (%8)
      }
      return (%5)
    })");
}

TEST(DeferChecks, MovesThemToTheNextNumberThatIsNeededAndToTheEnd) {
  const auto with = [](const std::string& nodes) {
    return R"(symbol a: index symbol b: index symbol n: index in 0..9 input "i" %i: i64[]
      main { %x = map(%i) {shape = [], body = -a0[]} )" +
           nodes + " return (%z) }";
  };
  const std::string read_a = "item(%x) {symbol = a} ",
                    check_a = R"(assert() {condition = 0 < a, message = "a"} )",
                    y = "%y = map(%x) {shape = [], body = a0[] * a0[]} ",
                    read_n = "item(%y) {symbol = n} ",
                    b = R"(item(%i) {symbol = b} assert() {condition = 0 < b, message = "b"} )",
                    z = "%z = map() {shape = [n], body = f32(1.0)} ";
  EXPECT_EQ(
      print(defer_checks(fuse_nothing(parse_module(with(read_a + check_a + y + read_n + b + z))))),
      print(fuse_nothing(parse_module(with(y + read_a + read_n + check_a + z + b)))));
}

TEST(Scatter, FindsTheAxesAlongWhichUpdatesNeverMeet) {
  const Shape base{4, symbol("n", {1, 99}), 6};
  const Value chosen({DType::I64, {4, 3, 6}});
  const Tensor offsets = compute(chosen.shape(), [&](const Index& i) {
    const Expr row = max(min(cast(DType::Index, chosen(i)), base[1] - 1), 0);
    return cast(DType::I64, flatten({i[0], row, i[2]}, base));
  });
  EXPECT_EQ(Scatter::at(base, offsets).parallel_axes, (Ints{0, 2}));
  const Tensor overlapping =
      compute({3, 3}, [](const Index& i) { return cast(DType::I64, i[0] + i[1]); });
  EXPECT_EQ(Scatter::at({5}, overlapping).parallel_axes, Ints());
}

TEST(Bufferize, UpdatesACacheWhereItIs) {
  const Module module = fuse(own_results(parse_module(R"(
    constant "empty" %empty: f32[999]
    input "at" %at: i64[2]
    input "row" %row: f32[2]
    input "cache" %cache: f32[999] state %empty written
    main {
      %next = scatter(%cache, %at, %row)
      %y = softmax(%next)
      return (%y, %next)
    })")));
  const BufferPlan plan = bufferize(module);
  EXPECT_EQ(plan.slots.at(module.main.results[1]), plan.slots.at(module.main.params[2]));
}

TEST(Bufferize, ReusesMemoryAndScattersInPlace) {
  const Module module = fuse_nothing(parse_module(R"(
    input "x" %x: f32[8]
    input "at" %at: i64[8]
    main {
      %a = softmax(%x)
      %b = softmax(%a)
      %c = softmax(%b)
      %d = scatter(%c, %at, %x)
      %e = softmax(%d)
      return (%e)
    })"));
  const BufferPlan plan = bufferize(module);
  const auto slots =
      mapped(module.main.nodes, [&](const Node& node) { return plan.slots.at(node.output()); });
  EXPECT_THAT(slots, testing::ElementsAre(2, 3, 2, 2, 4));
}

}  // namespace
}  // namespace flambeau
