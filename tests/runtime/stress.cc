// Eight threads on one model, of stress.ir, must get the bits that one thread gets.
#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstdio>
#include <flambeau/flambeau.hpp>
#include <thread>

namespace {

constexpr int64_t kWidth = 256, kThreads = 8, kCalls = 40;
constexpr std::array<int64_t, 5> kRows{1, 90, 7, 33, 160};

std::vector<float> call(flambeau::Session& session, int64_t rows) {
  std::vector<float> x(rows * kWidth);
  for (size_t i = 0; i < x.size(); ++i) x[i] = std::sin(static_cast<float>(i)) / 4;
  std::array shape{rows, kWidth};
  const auto outputs =
      session.run({{x.data(), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape.data(), nullptr, 0}});
  const auto* y = static_cast<const float*>(outputs[0]->dl_tensor.data);
  return {y, y + x.size()};
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) return 2;
  flambeau::Session alone{flambeau::Model(argv[1], 1)};
  std::array<std::vector<float>, kRows.size()> expected;
  std::ranges::transform(kRows, expected.begin(), [&](int64_t rows) { return call(alone, rows); });

  // With three threads for each caller, their launches run side by side.
  const flambeau::Model model(argv[1], 3 * kThreads);
  std::atomic<int64_t> right = 0;
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (int64_t first = 0; first < kThreads; ++first) {
    threads.emplace_back([&, first] {
      flambeau::Session session(model);
      for (int64_t i = first; i < first + kCalls; ++i) {
        if (call(session, kRows[i % kRows.size()]) == expected[i % kRows.size()]) ++right;
      }
    });
  }
  threads.clear();
  std::printf("%ld of %ld calls gave the bits of one thread\n", right.load(), kThreads * kCalls);
  return right == kThreads * kCalls ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
