#include "codegen/native.h"
#include "support.h"

namespace flambeau {
namespace {

// In a process of its own, since what LLVM was working on is never freed.
TEST(CodegenDeathTest, AFatalErrorInLlvmIsAnErrorAndCompilingGoesOn) {
  const Kernel kernel = parse_kernel(R"(
    kernel pairs(in: i32[], out: i32[]) work 16 parallel task < 1 {
      for lane < 16 lanes 16 { out[lane] = dot(in[lane], in[lane + 16], out[lane]) }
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

}  // namespace
}  // namespace flambeau
