#include <random>
#include "codegen/native.h"
#include "parse_kernel.h"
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

/// `formula` in each of 16 lanes, over `a`, `b` and `c`.
template <class Word>
std::array<Word, 16> in_lanes(const Target& target, const std::string& formula,
                              std::array<std::array<Word, 16>, 3> operands) {
  const char* type = sizeof(Word) == 4 ? "i32" : "i64";
  const Kernel kernel = parse_kernel(cat(
      "kernel k(a: ", type, "[], b: ", type, "[], c: ", type, "[], out: ", type,
      "[]) work 16 parallel task < 1 { for lane < 16 lanes 16 { out[lane] = ", formula, " } }"));
  std::array<Word, 16> out{};
  const std::array<void*, 4> buffers{&operands[0], &operands[1], &operands[2], &out};
  const KernelArguments arguments{buffers.data()};
  Library(compile_kernels({&kernel, 1}, target)).kernel("k")(&arguments, 0, 1);
  return out;
}

template <class Word>
std::array<Word, 16> random_words(int seed) {
  std::array<Word, 16> words{};
  std::ranges::generate(words, std::mt19937_64(seed));
  return words;
}

template <class Element, class Word>
auto elements_of(Word word) {
  return std::bit_cast<std::array<Element, sizeof(Word) / sizeof(Element)>>(word);
}

template <class Left, class Right, class Word>
int32_t dot_of(Word left, Word right, int32_t sum) {
  const auto a = elements_of<Left>(left);
  const auto b = elements_of<Right>(right);
  return static_cast<int32_t>(std::inner_product(a.begin(), a.end(), b.begin(), int64_t{sum}));
}

/// Each that this processor runs, and one that imitates every instruction. AVX-512 has the
/// instructions of AVX-VNNI in another encoding, so it can run that target's rows too.
std::vector<Target> dot_targets() {
  std::vector<Target> targets = parse_targets("x86-64-v3,x86-64-v3-vnni,x86-64-v4,x86-64-v4-vnni");
  std::erase_if(targets, [](const Target& target) { return !host_supports(target.name); });
  targets.emplace_back(targets.back()).dots.clear();
  if (host_supports("x86-64-v4-vnni")) {
    targets.emplace_back(targets[0]).dots = parse_targets("x86-64-v3-vnni")[0].dots;
  }
  return targets;
}

TEST(Codegen, DotInstructionsAgreeWithArithmetic) {
  auto a = random_words<int32_t>(1), any = random_words<int32_t>(2), small = any;
  const auto c = random_words<int32_t>(3);
  const auto check = [&]<class Left, class Right>(const Target& target, const char* call, Left,
                                                  Right, const std::array<int32_t, 16>& b) {
    const auto out =
        in_lanes<int32_t>(target, cat(call, ", a[lane], b[lane], c[lane])"), {a, b, c});
    for (size_t i = 0; i < out.size(); ++i) {
      EXPECT_EQ(out[i], (dot_of<Left, Right>(a[i], b[i], c[i]))) << target.name << ": " << call;
    }
  };
  for (int32_t& word : small) word = (word & 0x7F7F7F7F) | static_cast<int32_t>(0x80008000);
  // The first lane has the largest products that each form allows.
  a[0] = -1;
  any[0] = 0x7F7F8080;
  small[0] = 0x017FC0C0;
  for (const Target& target : dot_targets()) {
    check(target, "dot(i16, i16", int16_t{}, int16_t{}, any);
    check(target, "dot(u8, i8", uint8_t{}, int8_t{}, any);
    check(target, "dot(i8, i8", int8_t{}, int8_t{}, any);
    check(target, "dot_small_pairs(u8, i8", uint8_t{}, int8_t{}, small);
  }
}

TEST(Codegen, ADotOfTwoRowsKeepsTheirSumsApart) {
  const auto a = random_words<int64_t>(1), b = random_words<int64_t>(2),
             c = random_words<int64_t>(3);
  const auto out = in_lanes<int64_t>(
      host_target(), "dot_two_rows(i8, i8, a[0], a[1], b[lane], c[lane])", {a, b, c});
  for (size_t i = 0; i < out.size(); ++i) {
    for (const size_t row : {0, 1}) {
      EXPECT_EQ(elements_of<int32_t>(out[i])[row],
                (dot_of<int8_t, int8_t>(a[row], b[i], elements_of<int32_t>(c[i])[row])));
    }
  }
}

TEST(Codegen, LookupReplacesEachByte) {
  const auto a = random_words<int32_t>(1);
  std::array<int32_t, 16> fours{};
  fours.fill(0x302010F0);
  for (const Target& target : dot_targets()) {
    // A table that is no constant is imitated.
    for (const std::string first : {"807407856", "b[lane]"}) {
      const auto out = in_lanes<int32_t>(
          target,
          cat("lookup(a[lane] & 252645135, ", first, ", 1885360192, -1331654528, -253701952)"),
          {a, fours, fours});
      for (size_t i = 0; i < out.size(); ++i) {
        for (const size_t k : {0, 1, 2, 3}) {
          const int entry = elements_of<uint8_t>(a[i])[k] & 15;
          EXPECT_EQ(elements_of<uint8_t>(out[i])[k], entry == 0 ? 0xF0 : entry << 4);
        }
      }
    }
  }
}

TEST(Codegen, MulHighMultipliesEachHalf) {
  const auto a = random_words<int32_t>(1), b = random_words<int32_t>(2);
  const auto out = in_lanes<int32_t>(host_target(), "mul_high(a[lane], b[lane])", {a, b, b});
  for (size_t i = 0; i < out.size(); ++i) {
    for (const size_t k : {0, 1}) {
      EXPECT_EQ(elements_of<int16_t>(out[i])[k],
                elements_of<int16_t>(a[i])[k] * elements_of<int16_t>(b[i])[k] >> 16);
    }
  }
}

}  // namespace
}  // namespace flambeau
