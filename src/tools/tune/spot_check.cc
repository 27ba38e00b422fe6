#include "tools/tune/spot_check.h"

#include <cmath>

#include "codegen/native.h"
#include "schedule/schedule.h"

namespace flambeau {
namespace {

constexpr int64_t kSamples = 256;

}  // namespace

SpotCheck::SpotCheck(const Function& body, const Target& target)
    : tolerance_(
          std::ranges::any_of(body.nodes, [](const Node& n) { return is_half(n.output().dtype()); })
              ? 2e-2
              : 1e-3),
      sampler_(reference_samples(body, kSamples)),
      library_(compile_kernels({&sampler_, 1}, target)) {}

bool SpotCheck::passes(const Kernel& kernel, const KernelCall& call) const {
  std::vector<std::array<double, 2>> pairs(kSamples);
  std::vector<void*> buffers(call.buffers.begin(), call.buffers.end());
  buffers.push_back(pairs.data());
  const Ints scalars = mapped(sampler_.scalars, [&](const Expr& symbol) {
    const int64_t position = position_of(kernel.scalars, symbol);
    return position < std::ssize(kernel.scalars) ? call.scalars[position] : symbol->range.lo;
  });
  const KernelArguments ours{buffers.data(), scalars.data(), nullptr, math_table()};
  library_.kernel(sampler_.name.c_str())(&ours, 0, 1);

  double largest = 0;
  for (const auto& [expected, actual] : pairs) {
    if (std::isfinite(expected)) largest = std::max(largest, std::abs(expected));
  }
  return std::ranges::all_of(pairs, [&](const auto& pair) {
    const auto [expected, actual] = pair;
    return std::isfinite(expected) ? std::abs(actual - expected) <= tolerance_ * largest
                                   : !std::isfinite(actual);
  });
}

}  // namespace flambeau
