#include <random>
#include "codegen/native.h"
#include "runtime/devices/library.h"
#include "support.h"

namespace flambeau {
namespace {

// In a process of its own, since what LLVM was working on is never freed.
TEST(CodegenDeathTest, AFatalErrorInLlvmIsAnErrorAndCompilingGoesOn) {
  const Kernel kernel = parse_kernel(R"(
    kernel pairs(in: i32[], out: i32[]) work 16 parallel task < 1 {
      for lane < 16 lanes 16 { out[lane] = dot(i16, i16, in[lane], in[lane + 16], out[lane]) }
    })");
  const auto compile_both = [&] {
    const Target whole = parse_targets("x86-64-v4")[0];
    Target lacking = whole;
    lacking.features = "-avx512f";
    std::cerr << message_of([&] { compile_kernels({&kernel, 1}, lacking); });
    std::_Exit(compile_kernels({&kernel, 1}, whole).starts_with("\177ELF") ? 0 : 1);
  };
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(compile_both(), testing::ExitedWithCode(0), "LLVM cannot compile the kernels");
}

TEST(Codegen, NoDivisionIsMovedIntoTheMicrokernel) {
  const std::string assembly = listing(parse_module(R"(
    input "x" %x: f32[32, 768] input "w" %w: f32[192, 768, 16]
    main { %y = contraction(%x, %w) {columns = 3072} return (%y) })"),
                                       {.targets = parse_targets("x86-64-v4")}, Stage::Assembly);
  int divisions = 0;
  for (size_t at = 0; (at = assembly.find("\tdivl", at + 1)) != std::string::npos;) ++divisions;
  // The kernel has seven: those that cut it into tasks, and the pace of its prefetches.
  EXPECT_LE(divisions, 7);
}

// Each row of each table that this processor can run, and the imitation for bytes, which has none.
TEST(Codegen, DotInstructionsAgreeWithArithmetic) {
  constexpr int64_t kLanes = 16;
  std::array<int32_t, 2 * kLanes> in{};
  std::ranges::generate(in, std::mt19937(1));
  const auto check = [&]<class Left, class Right>(const Target& target, const char* types, Left,
                                                  Right) {
    const Kernel kernel =
        parse_kernel(cat("kernel k(in: i32[], out: i32[]) work 16 parallel task < 1 { for lane < "
                         "16 lanes 16 { out[lane] = dot(",
                         types, ", in[lane], in[lane + 16], i32(7)) } }"));
    std::array<int32_t, kLanes> out{};
    const std::array<void*, 2> buffers{in.data(), out.data()};
    const KernelArguments arguments{buffers.data()};
    Library(compile_kernels({&kernel, 1}, target)).kernel("k")(&arguments, 0, 1);
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      const auto left = std::bit_cast<std::array<Left, 4 / sizeof(Left)>>(in[lane]);
      const auto right = std::bit_cast<std::array<Right, 4 / sizeof(Right)>>(in[lane + kLanes]);
      const int64_t sum = std::inner_product(left.begin(), left.end(), right.begin(), int64_t{7});
      EXPECT_EQ(out[lane], static_cast<int32_t>(sum)) << target.name << ": " << types;
    }
  };
  for (const Target& target : parse_targets("x86-64-v3,x86-64-v4,x86-64-v4-vnni")) {
    if (!host_supports(target.name)) continue;
    check(target, "i16, i16", int16_t{}, int16_t{});
    check(target, "u8, i8", uint8_t{}, int8_t{});
  }
}

}  // namespace
}  // namespace flambeau
