#include "tools/profile/roofline.h"

#include <chrono>
#include <cstring>

#include "base/target.h"
#include "codegen/native.h"
#include "loops/writer.h"
#include "runtime/devices/executor.h"
#include "runtime/devices/library.h"
#include "runtime/memory.h"

namespace flambeau {
namespace {

constexpr int64_t kTasks = 256, kSteps = 4096, kChains = 12, kRounds = 10;

/// Each task runs independent chains of multiply-adds in whole registers. If it streams, each step
/// of each chain reads memory of its own.
Kernel chains(const std::string& name, int64_t lanes, bool streams) {
  Writer w;
  const Array in{buffer("in", DType::F32)}, out{buffer("out", DType::F32)};
  const Expr task = w.tasks({kTasks}, 0)[0];
  w.vector(lanes, lanes, [&](const Expr& lane) {
    const Exprs sums = mapped(sequence(0, kChains), [&](int64_t chain) {
      return w.cell("sum", in[chain * lanes + lane]);
    });
    const Expr factor = w.let("factor", in[lane]);
    w.loop("step", kSteps, [&](const Expr& step) {
      for (int64_t chain = 0; chain < kChains; ++chain) {
        const Expr term =
            streams ? in[((task * kChains + chain) * kSteps + step) * lanes + lane] : factor;
        w.store(sums[chain], fma(term, factor, sums[chain]));
      }
    });
    w.store(out[task * lanes + lane], std::accumulate(sums.begin() + 1, sums.end(), sums[0]));
  });
  return w.finish(name, {in.memory, out.memory});
}

double best_seconds(KernelFunction kernel, const KernelArguments& arguments, int threads) {
  const std::pair work(kernel, &arguments);
  const auto run = [](const void* context, int /*thread*/, int64_t begin, int64_t end) {
    const auto [function, given] = *static_cast<const decltype(work)*>(context);
    function(given, begin, end);
  };
  std::chrono::duration<double> best = std::chrono::hours(1);
  for (int round = 0; round < kRounds; ++round) {
    const auto start = std::chrono::steady_clock::now();
    run_in_parallel({run, &work, kTasks, threads});
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
  }
  return best.count();
}

}  // namespace

Roofline measure_roofline(int threads) {
  const Target target = parse_targets("host")[0];
  const int64_t lanes = target.vector_bytes / 4, count = kTasks * kChains * kSteps * lanes;
  const Library library(
      compile_kernels({{chains("compute", lanes, false), chains("stream", lanes, true)}}, target));
  Allocation in, out;
  in.reserve(count * 4);
  out.reserve(kTasks * lanes * 4);
  std::memset(in.data(), 0, count * 4);
  const std::array buffers{in.data(), out.data()};
  const auto per_second = [&](const char* name) {
    return static_cast<double>(count) /
           best_seconds(library.kernel(name), {buffers.data()}, threads);
  };
  return {2 * per_second("compute"), 4 * per_second("stream")};
}

}  // namespace flambeau
