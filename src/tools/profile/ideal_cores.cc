#include "tools/profile/ideal_cores.h"

#include "runtime/devices/executor.h"

namespace flambeau {

double modelled_seconds(const std::vector<double>& chunks, int64_t workers) {
  std::vector<double> busy_until(workers);
  for (const double chunk : chunks) *std::ranges::min_element(busy_until) += chunk;
  const double barrier = kBarrierSeconds + kBarrierSecondsForWorker * static_cast<double>(workers);
  return std::ranges::max(busy_until) + (workers > 1 ? barrier : 0);
}

IdealCores::IdealCores(Session& session) : session_(session) {
  if (!session.model().resident().device().is_host()) {
    throw UnsupportedError("cores can be modelled only for a model that runs on the CPU");
  }
  session.set_launcher(std::bind_front(&IdealCores::launch, this));
}

// The chunks are those that the executor's workers would take.
void IdealCores::launch(const stored::Launch& site, const KernelCall& call) {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point begin = Clock::now();
  const int64_t size = call.workers == 1 ? call.tasks : tasks_in_chunk(call.tasks, call.workers);
  std::vector<std::vector<double>>& chunks = samples_[{&site, call.tasks, call.workers}];
  chunks.resize((call.tasks + size - 1) / size);
  KernelCall chunk = call;
  chunk.workers = 1;
  for (std::vector<double>& times : chunks) {
    chunk.tasks = std::min(size, call.tasks - chunk.first_task);
    times.push_back(host_device().time(chunk));
    chunk.first_task += size;
  }
  seconds_in_launches_ += std::chrono::duration<double>(Clock::now() - begin).count();
}

std::map<const stored::Launch*, IdealCores::Times> IdealCores::times() const {
  const auto median = [](const std::vector<double>& values) { return percentile(values, 50); };
  std::map<const stored::Launch*, Times> result;
  for (const auto& [key, chunks] : samples_) {
    const auto& [site, tasks, workers] = key;
    const std::vector<double> usual = mapped(chunks, median);
    const auto runs = static_cast<double>(chunks[0].size());
    Times& times = result[site];
    times.serial += runs * std::accumulate(usual.begin(), usual.end(), 0.0);
    times.parallel += runs * modelled_seconds(usual, workers);
    times.tasks = tasks;
  }
  return result;
}

}  // namespace flambeau
