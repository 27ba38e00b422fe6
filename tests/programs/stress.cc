// Eight threads must get the bits that one thread gets, with a session each and with one for all.
// Each argument is a model of stress.ir or of counting.ir.
#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstdio>
#include <flambeau/flambeau.hpp>
#include <thread>

namespace {

constexpr int64_t kWidth = 256, kThreads = 8, kCalls = 20;
constexpr std::array<int64_t, 5> kRows{1, 90, 7, 33, 160};

struct Result {
  std::vector<float> y;
  float number = 0;  ///< Of the call, if the model counts them.
};

Result call(flambeau::Session& session, int64_t rows) {
  std::vector<float> x(rows * kWidth);
  for (size_t i = 0; i < x.size(); ++i) x[i] = std::sin(static_cast<float>(i)) / 4;
  std::array shape{rows, kWidth};
  const auto outputs =
      session.run({{x.data(), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape.data(), nullptr, 0}});
  const auto data = [&](size_t i) { return static_cast<const float*>(outputs[i]->dl_tensor.data); };
  return {{data(0), data(0) + x.size()}, outputs.size() > 1 ? *data(1) : 0};
}

bool threads_agree(const char* path, bool share_a_session) {
  flambeau::Session alone{flambeau::Model(path, 1)};
  std::array<Result, kRows.size()> expected;
  std::ranges::transform(kRows, expected.begin(), [&](int64_t rows) { return call(alone, rows); });

  // With three threads for each caller, their launches run side by side.
  const flambeau::Model model(path, 3 * kThreads);
  flambeau::Session shared(model);
  std::atomic<int64_t> right = 0, sum_of_numbers = 0;
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (int64_t first = 0; first < kThreads; ++first) {
    threads.emplace_back([&, first] {
      flambeau::Session own(model);
      for (int64_t i = first; i < first + kCalls; ++i) {
        const Result result = call(share_a_session ? shared : own, kRows[i % kRows.size()]);
        if (result.y == expected[i % kRows.size()].y) ++right;
        sum_of_numbers += std::lround(result.number);
      }
    });
  }
  threads.clear();
  std::printf("%s, %s: %ld of %ld calls gave the bits of one thread\n", path,
              share_a_session ? "one session" : "a session each", right.load(), kThreads * kCalls);
  // Each session numbers its calls from 1 up.
  const int64_t last = share_a_session ? kThreads * kCalls : kCalls;
  const int64_t expected_sum = expected[0].number == 0 ? 0 : kThreads * kCalls * (last + 1) / 2;
  return right == kThreads * kCalls && sum_of_numbers == expected_sum;
}

}  // namespace

int main(int argc, char** argv) try {
  const auto passes = [](const char* path) {
    return threads_agree(path, false) && threads_agree(path, true);
  };
  return argc > 1 && std::all_of(argv + 1, argv + argc, passes) ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
