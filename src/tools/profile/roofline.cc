#include "tools/profile/roofline.h"

#include <chrono>
#include <cstring>

#include "codegen/native.h"
#include "expr/dot.h"
#include "loops/writer.h"
#include "runtime/devices/executor.h"
#include "runtime/devices/library.h"
#include "runtime/memory.h"
#include "schedule/cpu/amx.h"

namespace flambeau {
namespace {

constexpr int64_t kTasks = 256, kSteps = 4096, kChains = 12, kRounds = 10;

/// Each task runs independent chains of multiply-adds in whole registers. `add` takes a chain's
/// sum, a constant, and memory that is for this step alone, and gives the next sum.
Kernel chains(const std::string& name, DType type, int64_t lanes, const Formula& add) {
  Writer w;
  const Array in{buffer("in", type)}, out{buffer("out", type)};
  const Expr task = w.tasks({kTasks}, 0)[0];
  w.vector(lanes, lanes, [&](const Expr& lane) {
    const Exprs sums = mapped(sequence(0, kChains), [&](int64_t chain) {
      return w.cell("sum", in[chain * lanes + lane]);
    });
    const Expr factor = w.let("factor", in[lane]);
    w.loop("step", kSteps, [&](const Expr& step) {
      for (int64_t chain = 0; chain < kChains; ++chain) {
        const Expr own = in[((task * kChains + chain) * kSteps + step) * lanes + lane];
        w.store(sums[chain], add({sums[chain], factor, own}));
      }
    });
    w.store(out[task * lanes + lane], std::accumulate(sums.begin() + 1, sums.end(), sums[0]));
  });
  return w.finish(name, {in.memory, out.memory});
}

/// One product of tiles does the work of 16 rows by 16 steps of a dot product. So this does as much
/// as `chains` does.
Kernel tiles_of(const DotInstruction& instruction) {
  constexpr int64_t kProducts = kChains * kSteps / (kAmxRows * kAmxSteps), kInSums = 4;
  Writer w;
  const Array in{buffer("in", DType::I32)}, out{buffer("out", DType::I32)};
  w.tasks({kTasks}, 0);
  with_tile_registers(w, [&] {
    const AmxSums sums(w, instruction, AmxSums::kMostRows, AmxSums::kMostPanels);
    const AmxSums::Product product{[&](const Expr& row) { return in[row * kAmxSteps]; },
                                   [&](int64_t /*panel*/) { return in[0]; }};
    sums.add(std::vector(kProducts / kInSums, product));
  });
  return w.finish(cat("dot_", instruction.types.right), {in.memory, out.memory});
}

/// The sum is also a factor, or else the products would be computed once, outside the loop.
Kernel chains_of(const DotInstruction& instruction) {
  const DotTypes types = instruction.types;
  return chains(cat("dot_", types.right), types.sum(), instruction.lanes, [&](const Exprs& e) {
    const auto word = [&](const Expr& x) {
      return is_float(x.type()) ? bitcast(types.word(), x) : x;
    };
    return dot(types, Exprs(types.rows(), word(e[0])), word(e[1]), e[0]);
  });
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

double Roofline::operations_on(DType factors) const {
  if (operations_per_second.empty()) return 0;
  return operations_per_second.at(operations_per_second.contains(factors) ? factors : DType::F32);
}

Roofline measure_roofline(const Target& target, int threads) {
  const int64_t lanes = target.vector_bytes / 4, steps = kTasks * kChains * kSteps;
  std::vector<Kernel> kernels{
      chains("compute", DType::F32, lanes, [](const Exprs& e) { return fma(e[1], e[1], e[0]); }),
      chains("stream", DType::F32, lanes, [](const Exprs& e) { return fma(e[2], e[1], e[0]); })};
  std::map<DType, DotInstruction> fastest;  // A target lists its fastest instructions first.
  for (const DotInstruction& instruction : target.dots) {
    if (fastest.emplace(instruction.types.right, instruction).second) {
      kernels.push_back(
          (instruction.types.form == DotForm::Tile ? tiles_of : chains_of)(instruction));
    }
  }
  const Library library(compile_kernels(kernels, target));
  Allocation in, out;
  in.reserve(steps * lanes * 4);
  out.reserve(kTasks * lanes * 4);
  std::memset(in.data(), 0, steps * lanes * 4);
  const std::array buffers{in.data(), out.data()};
  const auto per_second = [&](const std::string& name, int64_t in_step) {
    return static_cast<double>(steps * in_step) /
           best_seconds(library.kernel(name.c_str()), {buffers.data()}, threads);
  };
  Roofline limits{{{DType::F32, per_second("compute", 2 * lanes)}},
                  per_second("stream", 4 * lanes)};
  for (const auto& [type, dot] : fastest) {
    limits.operations_per_second[type] =
        per_second(cat("dot_", type), 2 * dot.types.elements() * dot.types.rows() * dot.lanes);
  }
  return limits;
}

}  // namespace flambeau
