#include "passes/passes.h"

#include "passes/bufferize.h"
#include "support.h"

namespace flambeau {
namespace {

/// Names and spacing do not count.
void expect_pass(const std::function<Module(Module)>& pass, std::string_view before,
                 std::string_view after) {
  EXPECT_EQ(print(pass(parse_module(before))), print(parse_module(after)));
}

Module fuse_freely(Module module) { return fuse(std::move(module)); }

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

TEST(LowerContractions, PacksTheRightOperand) {
  const std::string head = R"(input "x" %x: f32[5, 8] input "w" %w: f32[20, 8] main {)";
  expect_pass([](Module m) { return lower_contractions(std::move(m)); },
              head + "%y = matmul(%x, %w) {transposed = true} return (%y) }", head + R"(
      %panels: f32[2, 8, 16] = pack(%w) {transposed = true}
      %y = contraction(%x, %panels) {columns = 20}
      return (%y)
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
  EXPECT_THAT(mapped(module.main.nodes, [](const Node& node) { return cat(node.output().type()); }),
              testing::ElementsAre("f32[1, 5, 7, 16]", "f32[1, 16, 5, 7]"));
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
