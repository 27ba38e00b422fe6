// The passes that choose how a target computes an operator.
#include "passes/passes.h"
#include "support.h"

namespace flambeau {
namespace {

TEST(LowerComplex, LeavesPlanesInsideAndPairsAtThePorts) {
  expect_pass([](Module module) { return cse_and_dce(lower_complex(std::move(module))); }, R"(
    input "z" %z: c64[4]
    main {
      %s = scan(%z) {axis = 0}
      return (%s)
    })",
              R"(
    input "z" %z: f32[4, 2] complex
    main {
      %x = map(%z) {shape = [4], body = a0[i0, 0]}
      %re = scan(%x) {axis = 0}
      %y = map(%z) {shape = [4], body = a0[i0, 1]}
      %im = scan(%y) {axis = 0}
      %s = map(%re, %im) {shape = [4, 2], body = select(i1 == 0, a0[i0], a1[i0])}
      return (%s)
    }
    outputs ["output_0"]
    complex [0])");
}

TEST(LowerComplex, MakesOneMapOfAChain) {
  const Module module = lower_complex(parse_module(R"(
    input "z" %z: c64[4]
    main {
      %a = map(%z) {shape = [4], body = a0[i0] * a0[i0]}
      %b = map(%a) {shape = [4], body = exp(a0[3 - i0])}
      return (%b)
    })"));
  EXPECT_EQ(module.main.nodes.size(), 1);
}

TEST(SplitGroupNorms, SumsEachLineAndChannelOfALargeImageApart) {
  const auto types_after = [](int side) {
    const Module module = split_group_norms(parse_module(
        cat("input \"x\" %x: f32[2, 6, ", side, ", ", side,
            "] main { %y = group_norm(%x) {groups = 3, axes = [2, 3]} return (%y) }")));
    return mapped(module.main.nodes,
                  [](const Node& n) { return cat(name_of(n.op), " ", n.output().type()); });
  };
  EXPECT_THAT(types_after(4), testing::ElementsAre("group_norm f32[2, 6, 4, 4]"));
  EXPECT_THAT(
      part(types_after(9), 0, 3),
      testing::ElementsAre("map f32[2, 6, 9, 1]", "map f32[2, 6, 1, 1]", "map f32[2, 3, 1, 1, 1]"));
}

TEST(SplitWindows, ComputesEachTapOnlyWhereItIsInside) {
  const std::string head = R"(input "x" %x: f32[1, 32, 5] input "w" %w: f32[16, 32, 2] main {)";
  const Module module = split_windows(parse_module(head + R"(
      %y = conv(%x, %w) {strides = [1], padding = [4], dilations = [8]}
      return (%y)
    })"));
  std::vector<std::string> products;
  for (const Node& node : module.main.nodes) {
    if (node.is<Conv>()) products.push_back(cat(node.output().type()));
  }
  EXPECT_THAT(products, testing::ElementsAre("f32[1, 16]", "f32[1, 16]"));
}

TEST(LowerContractions, PacksTheRightOperand) {
  const std::string head = R"(input "x" %x: f32[5, 8] input "w" %w: f32[20, 8] main {)";
  expect_pass([](Module m) { return lower_contractions(std::move(m)); },
              head + "%y = matmul(%x, %w) {transposed = true} return (%y) }", head + R"(
      %panels: f32[2, 8, 16] = pack(%w) {transposed = true}
      %y = contraction(%x, %panels) {columns = 20}
      return (%y)
    })");
}

TEST(LowerContractions, ChoosesAMethodForEachConvolution) {
  const auto lowered = [](const std::string& weight, const std::string& side, int groups) {
    return print(
        lower_contractions(parse_module(cat(weight, "input \"x\" %x: f32[1, 64, ", side, ", ", side,
                                            "] main { %y = conv(%x, %w) {strides = [1, 1], padding "
                                            "= [1, 1], dilations = [1, 1], groups = ",
                                            groups, "} return (%y) }"))));
  };
  using testing::HasSubstr;
  EXPECT_THAT(lowered(R"(constant "w" %w: f32[64, 64, 3, 3])", "56", 1), HasSubstr("side = 4"));
  EXPECT_THAT(lowered(R"(constant "w" %w: f32[64, 64, 3, 3])", "6", 1), HasSubstr("side = 2"));
  EXPECT_THAT(lowered(R"(input "w" %w: f32[64, 64, 3, 3])", "56", 1), HasSubstr("contraction"));
  EXPECT_THAT(lowered(R"(input "w" %w: f32[64, 1, 3, 3])", "56", 64), HasSubstr("direct_conv"));
}

TEST(LowerContractions, ChoosesByTheHintOfADynamicSize) {
  const auto lowered = [](int hint) {
    return print(lower_contractions(parse_module(cat("symbol n: index in 1..inf hint ", hint, R"(
      constant "w" %w: f32[64, 64, 3, 3] input "x" %x: f32[1, 64, n, n]
      main {
        %y = conv(%x, %w) {strides = [1, 1], padding = [1, 1], dilations = [1, 1]}
        return (%y)
      })"))));
  };
  EXPECT_THAT(lowered(6), testing::HasSubstr("side = 2"));
  EXPECT_THAT(lowered(56),
              testing::AllOf(testing::HasSubstr("side = 4"), testing::HasSubstr("hint 56")));
}

TEST(LowerQuantised, MultipliesTheIntegersAndThenScales) {
  const std::string head =
      R"(constant "q" %q: i8[32, 16] constant "s" %s: f32[32, 1] input "x" %x: f32[4, 16]
    main {)";
  expect_pass([](Module m) { return lower_quantised(std::move(m), {}); }, head + R"(
      %w = dequantise(%q, %s) {encoding = i8_as_f32 rows by 16, depth = 16, the_programs = true}
      %y = matmul(%x, %w) {transposed = true}
      return (%y)
    })",
              head + R"(
      %3 = map(%q) {shape = [1, 32, 4], body = i32(0) | (i32(a0[i1, 4 * i2]) & i32(255)) << i32(0)
            | (i32(a0[i1, 4 * i2 + 1]) & i32(255)) << i32(8) | (i32(a0[i1, 4 * i2 + 2]) &
            i32(255)) << i32(16) | (i32(a0[i1, 4 * i2 + 3]) & i32(255)) << i32(24)}
      %4 = pack(%3) {transposed = true}
      %5 = map(%x) {shape = [1, 4, 16], body = a0[i1, i2]}
      %6 = contraction(%5, %4) {columns = 32, left = full rows, right = i8_as_f32 panels}
      %7 = map(%6) {shape = [4, 1, 32], body = a0[0, i0, i2]}
      %8 = map(%7) {shape = [4, 32], body = a0[i0, 0, i1]}
      %9 = map(%s) {shape = [32], body = a0[i0, 0]}
      %10 = map(%8, %9) {shape = [4, 32], body = a0[i0, i1] * a1[i1]}
      return (%10)
    })");
}

TEST(SharePackedWeights, LooksATiedTableUpInItsPanels) {
  const std::string head = R"(
    constant "w" %w: f32[20, 8]
    prepare { %panels = pack(%w) {transposed = true} return (%panels) }
    input "x" %x: f32[5, 8]
    main { %y = contraction(%x, %panels) {columns = 20})";
  expect_pass(share_packed_weights,
              head + "%row = map(%w) {shape = [8], body = a0[17, i0]} return (%y, %row) }",
              head + R"(
      %w_again = map(%panels) {shape = [20, 8], body = a0[i0 / 16, i1, i0 % 16]}
      %row = map(%w_again) {shape = [8], body = a0[17, i0]}
      return (%y, %row)
    })");
}

TEST(SplitReductions, ReducesPiecesFirst) {
  const auto for_gpu = [](Module m) { return split_reductions(std::move(m), Workers::Blocks); };
  const std::string head = R"(input "x" %x: f32[2, 20000] main {)";
  expect_pass(
      for_gpu,
      head + "%y = map(%x) {shape = [2], body = maximum(k < 20000: a0[i0, k])} return (%y) }",
      head + R"(
      %pieces = map(%x) {shape = [5, 2],
                         body = maximum(k < min(20000 - 4096 * i0, 4096): a0[i1, 4096 * i0 + k])}
      %y = map(%pieces) {shape = [2], body = maximum(k < 5: a0[k, i0])}
      return (%y)
    })");
  const std::string many =
      R"(input "x" %x: f32[99, 20000] main { %y = softmax(%x) {axis = 1} return (%y) })";
  expect_pass(for_gpu, many, many);
}

TEST(SplitReductions, CutsAnOuterAxisAndAddsInFloat64OnACpu) {
  const std::string head = R"(input "x" %x: f32[320, 1000] main {)";
  expect_pass(
      [](Module m) { return split_reductions(std::move(m), Workers::Cores); },
      head + "%y = map(%x) {shape = [], body = sum(j < 320, k < 1000: a0[j, k])} return (%y) }",
      head + R"(
      %pieces = map(%x) {shape = [20], body = sum(k < 16, k_1 < 1000: f64(a0[16 * i0 + k, k_1]))}
      %y = map(%pieces) {shape = [], body = f32(sum(k < 20: a0[k]))}
      return (%y)
    })");
}

TEST(UseCublas, TakesALargeProductWithItsBias) {
  const auto for_cuda = [](Module m) { return use_cublas(std::move(m), Backend::Cuda); };
  const std::string head =
      R"(input "x" %x: f32[64, 512] input "w" %w: f32[512, 512] input "b" %b: f32[512] main {)";
  expect_pass(for_cuda, head + R"(
      %p = contraction(%x, %w) {columns = 512, right = full columns}
      %view = map(%p) {shape = [2, 32, 512], body = a0[32 * i0 + i1, i2]}
      %y = map(%view, %b) {shape = [2, 32, 512], body = a0[i0, i1, i2] + a1[i2]}
      return (%y)
    })",
              head + R"(
      %p = call(%x, %w, %b) {function = "flambeau.cublas.matmul", results = [f32[64, 512]],
                             objects = ["", "", "", ""], numbers = [0], text = "full", is_pure = true}
      %y = map(%p) {shape = [2, 32, 512], body = a0[32 * i0 + i1, i2]}
      return (%y)
    })");
  const std::string small = R"(input "x" %x: f32[8, 8] main { 
 %y = contraction(%x, %x) {columns = 8, right = full columns} return (%y) })";
  expect_pass(for_cuda, small, small);
}

TEST(LowerSorts, SortsIntegerKeysInTheRuntime) {
  const std::string head = R"(input "x" %x: i16[2, 9]
    main {)";
  expect_pass(lower_sorts, head + R"(
      %y = argsort(%x) {axis = 1, count = 9}
      return (%y)
    })",
              head + R"(
      %1 = map(%x) {shape = [2, 9], body = i32(a0[i0, i1])}
      %2 = map() {shape = [2, 1], body = i64(0)}
      %3 = call(%1, %2) {function = "flambeau.sort", results = [i64[2, 9]], objects = ["", "",
            ""], is_pure = true}
      return (%3)
    })");
}

TEST(FoldQueryHeads, MakesQueriesOfTheHeadsThatShareAKey) {
  const std::string head = R"(input "q" %q: f32[1, 1, 4, 8] input "k" %k: f32[1, 9, 1, 8]
    main {)";
  expect_pass(fold_query_heads, head + R"(
      %y = attention(%q, %k, %k) {scale = 0.5}
      return (%y)
    })",
              head + R"(
      %2 = map(%q) {shape = [1, 4, 1, 8], body = a0[0, 0, i1, i3]}
      %3 = attention(%2, %k, %k) {scale = 0.5}
      %4 = map(%3) {shape = [1, 1, 4, 8], body = a0[0, i2, 0, i3]}
      return (%4)
    })");
}

TEST(SplitKeys, MergesTheSoftmaxesOfTheParts) {
  const std::string head = R"(input "q" %q: f32[1, 1, 1, 8] input "k" %k: f32[1, 1024, 1, 8]
    main {)";
  expect_pass(split_keys, head + R"(
      %y = attention(%q, %k, %k) {scale = 0.5}
      return (%y)
    })",
              head + R"(
      %2 = split_attention(%q, %k, %k) {scale = 0.5}
      %3 = map(%2) {shape = [1, 1, 1, 5], body = exp(a0[0, 0, 0, i3, 8] - ($1 = select(($0 =
            maximum(k < 5: a0[0, 0, 0, k, 8])) == f32(-inf), f32(0.0), $0))) / select(($2 =
            sum(k_1 < 5: exp(a0[0, 0, 0, k_1, 8] - $1) * a0[0, 0, 0, k_1, 9])) == f32(0.0),
            f32(1.0), $2)}
      %4 = map(%3, %2) {shape = [1, 1, 1, 8], body = sum(k_2 < 5: a0[0, 0, 0, k_2] * a1[0, 0, 0,
            k_2, i3])}
      return (%4)
    })");
}

TEST(RoundAttention, FollowsTheFormatOfMatmulsWhereThereAreManyQueries) {
  const auto program = [](std::string_view many) {
    return cat(R"(input "q" %q: f32[1, 1, 1, 8] input "k" %k: f32[1, 40, 1, 8]
      main { %one = attention(%q, %k, %k) {scale = 0.5} %many = )",
               many, " return (%one, %many) }");
  };
  const ContractionPlan plan{.matmuls = &number_format("bf16x2_split"), .has_amx = true};
  expect_pass([&](Module m) { return round_attention(std::move(m), plan); },
              program("attention(%k, %k, %k) {scale = 0.5}"),
              program("rounded_attention(%k, %k, %k) {scale = 0.5, format = bf16x2_split}"));
}

TEST(LimitOperands, StoresAPartOfALongFormula) {
  const std::string head = R"(input "a" %a: f32[4] input "b" %b: f32[4] input "c" %c: f32[4]
    main {)";
  expect_pass([](Module m) { return limit_operands(std::move(m), 2); }, head + R"(
      %y = map(%a, %b, %c) {shape = [4], body = a0[i0] * a1[i0] + a2[i0]}
      return (%y)
    })",
              head + R"(
      %3 = map(%a, %b) {shape = [4], body = a0[i0] * a1[i0]}
      %4 = map(%3, %c) {shape = [4], body = a0[i0] + a1[i0]}
      return (%4)
    })");
}

}  // namespace
}  // namespace flambeau
