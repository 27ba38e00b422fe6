#include "graph/builder.h"
#include "loops/ir.h"
#include "parse_kernel.h"
#include "support.h"

namespace flambeau {
namespace {

using testing::HasSubstr;

constexpr std::string_view kProgram = R"(
  symbol n: index in 0..512
  symbol u: index in 0..inf
  symbol step: index in 0..inf
  constant "w" %w: f32[2, 3] = [1.0, 2.0, 3.0, 4.0, 5.0, -0.5]
  input "x" %x: f32[n, 2]
  input "count" %count: i64[]
  main {
    item(%count) {symbol = u}
    assert() {condition = u < 9, message = "got {}", shown = [u]}
    %y = matmul(%x, %w)
    %z = loop(%y) {step = step, count = u} do (%carried: f32[n, 3]) {
      %next = softmax(%carried) {axis = 1}
      return (%next)
    }
    %order = argsort(%z) {axis = 0}
    return (%z, %order)
  })";

TEST(GraphText, ParsesBackAtEachStage) {
  for (const Stage stage : {Stage::Imported, Stage::Graph}) {
    const std::string text = listing(parse_module(kProgram), {}, stage);
    EXPECT_EQ(print(parse_module(text)), text);
  }
}

TEST(GraphText, NamesWhatPositionsShare) {
  Builder b;
  const Value x = b.parameter({DType::I64, {9, 9}});
  Expr found = x({0, 0});
  for (int i = 0; i < 40; ++i) {
    found = x(unflatten(clamp(cast(DType::Index, found), 0, 80), x.shape()));
  }
  const std::string text =
      print(Module{.main = b.finish({Tensor({}, found)}), .parameters = {{"x"}}, .outputs = {"y"}});
  EXPECT_LT(text.size(), 9999);
  EXPECT_EQ(print(parse_module(text)), text);
}

TEST(GraphText, CompilesFromItsOptimisedForm) {
  std::vector<float> x{1, 2};
  Ints count{0};
  Session session(compile_text(listing(parse_module(kProgram), {}, Stage::Graph)));
  EXPECT_EQ(floats_of(session.run({{view_of(x, {1, 2}), view_of(count, {})}})[0]),
            (std::vector<float>{9, 12, 2}));
}

TEST(GraphText, SaysWhereItIsWrong) {
  EXPECT_THAT(
      message_of<FormatError>([] { parse_module("main {\n %y = softmax(%x)\n return (%y) }"); }),
      AllOf(HasSubstr("line 2"), HasSubstr("%x is not defined")));
  EXPECT_THAT(message_of<FormatError>([] { parse_module("main { %y = nonsense() }"); }),
              HasSubstr("an operator"));
}

TEST(LoopText, ParsesBack) {
  const std::string all = listing(parse_module(kProgram), {}, Stage::Loops);
  int kernels = 0;
  for (size_t begin = 0; begin < all.size(); ++kernels) {
    const size_t end = std::min(all.find("\nkernel ", begin), all.size());
    const std::string text = all.substr(begin, end - begin);
    EXPECT_EQ(print(parse_kernel(text)), text);
    begin = end + 1;
  }
  EXPECT_GE(kernels, 3);
}

TEST(LoopText, ReadsTheManualsListing) {
  const Bytes page = map_file(std::filesystem::path(__FILE__).parent_path() / "../../docs/ir.md");
  const std::string_view listing = page.view.substr(page.view.find("kernel double"));
  EXPECT_EQ(parse_kernel(listing.substr(0, listing.find("```"))).name, "double");
}

TEST(LoopText, HasBlocksOfThreads) {
  const auto kernel = [](const std::string& body) {
    return print(parse_kernel(
        "kernel k(a: f32[]) shared s: f32[] of 8 parallel b < 2 threads t < 8 {" + body + "}"));
  };
  const std::string text = kernel("s[t] = a[t] if b < 1 { barrier } a[t] = s[7 - t]");
  EXPECT_EQ(print(parse_kernel(text)), text);
  EXPECT_THAT(text, AllOf(HasSubstr("shared s"), HasSubstr("threads t < 8"), HasSubstr("barrier")));
  for (const char* body : {"if t < 4 { barrier }", "for i < t { barrier }"}) {
    EXPECT_THAT(message_of([&] { kernel(body); }), HasSubstr("may not reach a barrier"));
  }
}

TEST(LoopText, HasWarpsAndWideCopies) {
  const auto kernel = [](const std::string& body) {
    return print(parse_kernel(
        "kernel k(a: f32[], w: i32[]) parallel b < 2 threads t < 32 { allocate c: f32[] of 4 " +
        body + "}"));
  };
  const std::string shuffle = "shuffle x: f32 = c[0] by 16 a[t] = x ",
                    mma = "mma f16 [c[0], c[1], c[2], c[3]] [w[0], w[1], w[2], w[3]] [w[4], w[5]] ";
  const std::string text = kernel("copy 4 of c[0] = a[4 * t] " + mma + shuffle);
  EXPECT_EQ(print(parse_kernel(text)), text);
  EXPECT_THAT(text,
              AllOf(HasSubstr("copy 4 of c[0]"), HasSubstr("mma f16 [c[0], "), HasSubstr("by 16")));
  for (const std::string& body : {shuffle, mma}) {
    EXPECT_THAT(message_of([&] { kernel("if t < 4 {" + body + "}"); }), HasSubstr("may not reach"));
  }
  EXPECT_THAT(message_of([&] { kernel("copy 3 of c[0] = a[0]"); }), HasSubstr("4, 8 or 16 bytes"));
}

TEST(LoopText, IsVerified) {
  const auto complaint = [](const std::string& body) {
    return message_of([&] { parse_kernel("kernel k(a: f32[]) parallel t < 1 {" + body + "}"); });
  };
  EXPECT_EQ(complaint("for i < 4 { a[i] = f32(1.0) }"), "nothing was thrown");
  EXPECT_THAT(complaint("for i < 4 { } a[i] = f32(1.0)"), HasSubstr("i "));
  EXPECT_THAT(complaint("a[0] = i32(1)"), HasSubstr("i32"));
}

}  // namespace
}  // namespace flambeau
