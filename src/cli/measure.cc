#include "cli/measure.h"

#include <sys/resource.h>

#include <cmath>
#include <cstdio>
#include <map>
#include <nlohmann/json.hpp>

#include "cli/step.h"
#include "cli/terminal.h"
#include "tools/profile/ideal_cores.h"
#include "tools/profile/roofline.h"

namespace flambeau {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

/// What is measured: a call on tensors, or a step of a language model, which needs a cache.
class Measured {
 public:
  Measured(std::shared_ptr<const Model> model, const CallOptions& options) {
    const bool takes_cache = model->header().generation() != nullptr &&
                             contains(std::array{"", "main", "encode"}, options.method);
    if (!takes_cache) {
      call_ = std::make_unique<CommandLineCall>(std::move(model), options);
      return;
    }
    if (!options.named_inputs.empty() || !options.file_of_inputs.empty()) {
      throw InputError("a language model is measured on made-up tokens: give only their --shape");
    }
    if (!options.method.empty()) model->find_function(options.method);
    step_ = std::make_unique<RepeatedStep>(std::move(model), options.method == "encode",
                                           parse_shapes(options.shapes));
  }

  Session& session() { return call_ ? call_->session() : step_->session(); }
  void run() { call_ ? void(call_->run()) : step_->run(); }
  std::string describe_inputs() const {
    return call_ ? call_->describe_inputs() : step_->describe();
  }
  int64_t tokens() const { return step_ ? step_->tokens() : 0; }

 private:
  std::unique_ptr<CommandLineCall> call_;
  std::unique_ptr<RepeatedStep> step_;
};

/// The seconds that each call took. State is reset between calls, so that a cache never fills.
std::vector<double> repeat(
    Measured& call, double seconds, const std::function<void()>& before = [] {}) {
  std::vector<double> times;
  const Clock::time_point first = Clock::now();
  ProgressBar bar;
  do {
    bar.show("measuring", seconds == 0 ? 0 : seconds_since(first) / seconds);
    call.session().reset();
    before();
    const Clock::time_point start = Clock::now();
    call.run();
    times.push_back(seconds_since(start));
  } while (seconds_since(first) < seconds);
  return times;
}

/// One launch of the program, over all the times that it ran.
struct Site {
  const stored::Launch* launch = nullptr;
  std::vector<double> seconds;
  double operations = 0, bytes = 0;  ///< In all.
};

std::string kernel_of(const Model& model, const stored::Launch& launch) {
  return model.variant().kernels()->Get(launch.kernel())->str();
}

std::string origin_of(const stored::Launch& launch) {
  return flatbuffers::GetString(launch.origin());
}

DType factors_of(const stored::Launch& launch) { return static_cast<DType>(launch.multiplies()); }

void write_trace(const std::string& path, const Model& model,
                 const std::vector<LaunchRecord>& records) {
  auto events = nlohmann::json::array();
  for (const LaunchRecord& record : records) {
    events.push_back(
        {{"name", kernel_of(model, *record.launch)},
         {"ph", "X"},
         {"pid", 1},
         {"tid", 1},
         {"ts", std::chrono::duration<double, std::micro>(record.start - records[0].start).count()},
         {"dur", record.seconds * 1e6},
         {"args",
          {{"origin", origin_of(*record.launch)},
           {"operations", record.operations},
           {"bytes", record.bytes}}}});
  }
  write_file(path, nlohmann::json{{"traceEvents", events}}.dump(
                       -1, ' ', false, nlohmann::json::error_handler_t::replace));
}

/// Single-threaded calls alternate with modelled ones, since a machine's speed drifts.
void profile_on_ideal_cores(const CallOptions& call_options, const MeasureOptions& options) {
  const auto model = Model::load(call_options.model, {options.cores});
  Measured call(model, call_options);
  Measured alone(std::make_shared<const Model>(model->file(), 1), call_options);
  call.run();
  // NOLINTNEXTLINE(misc-const-correctness): the session's launches change it.
  IdealCores cores(call.session());
  std::vector<double> on_one_thread, between_launches;
  const Clock::time_point start = Clock::now();
  do {
    on_one_thread.push_back(repeat(alone, 0)[0]);
    const double before = cores.seconds_in_launches();
    const double whole = repeat(call, 0)[0];
    between_launches.push_back(whole - (cores.seconds_in_launches() - before));
  } while (seconds_since(start) < options.seconds);

  // From here on, times are in milliseconds for each call.
  const double scale = 1e3 / static_cast<double>(on_one_thread.size());
  const double uncut = percentile(on_one_thread, 50) * 1e3;
  double serial = percentile(between_launches, 50) * 1e3;
  double parallel = serial;
  // A launch's loss is its modelled time, minus the time that it would take with a perfect
  // speed-up.
  std::multimap<double, std::pair<const stored::Launch*, IdealCores::Times>, std::greater<>>
      by_loss;
  for (const auto& [launch, times] : cores.times()) {
    serial += times.serial * scale;
    parallel += times.parallel * scale;
    by_loss.emplace((times.parallel - times.serial / options.cores) * scale,
                    std::pair(launch, times));
  }
  std::printf("%s\n%.3f ms of tasks take, by the model, %.3f ms on %d cores: a speed-up of %.1fx\n",
              call.describe_inputs().c_str(), serial, parallel, options.cores, serial / parallel);
  std::printf("one thread, with fewer and larger tasks, takes %.3f ms: %.1fx as long\n", uncut,
              uncut / parallel);
  std::printf(
      "a barrier counts %.1f us, and %.1f us for each worker; memory bandwidth is left out\n\n",
      kBarrierSeconds * 1e6, kBarrierSecondsForWorker * 1e6);
  std::printf("%9s %9s %8s %7s  %-20s %s\n", "ms lost", "ms", "speed-up", "tasks", "kernel",
              "origin");
  for (const auto& [lost, site] : by_loss) {
    const auto& [launch, times] = site;
    std::printf("%9.3f %9.3f %7.1fx %7ld  %-20s %s\n", lost, times.parallel * scale,
                times.serial / times.parallel, times.tasks, kernel_of(*model, *launch).c_str(),
                printable(origin_of(*launch)).c_str());
  }
}

}  // namespace

void bench(const CallOptions& call_options, const MeasureOptions& options) {
  const Clock::time_point start = Clock::now();
  auto model = Model::load(call_options.model, {call_options.threads});
  const double loading = seconds_since(start);
  Measured call(model, call_options);
  const double first = repeat(call, 0)[0];
  const std::vector<double> times = repeat(call, options.seconds);
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  std::printf("inputs       %s\n", call.describe_inputs().c_str());
  std::printf("target       %s, %d threads\n", model->variant().target()->c_str(),
              model->threads());
  if (const Device& device = model->resident().device(); !device.is_host()) {
    std::printf("device       %s\n", device.name().c_str());
  }
  std::printf("load         %.3f ms\nfirst call   %.3f ms\n", loading * 1e3, first * 1e3);
  std::printf("latency      p50 %.3f ms, p90 %.3f ms, p99 %.3f ms, over %zu calls\n",
              percentile(times, 50) * 1e3, percentile(times, 90) * 1e3, percentile(times, 99) * 1e3,
              times.size());
  const double rate =
      static_cast<double>(times.size()) / std::accumulate(times.begin(), times.end(), 0.0);
  std::printf("throughput   %.1f calls/s", rate);
  if (call.tokens() != 0) std::printf(", %.1f tokens/s", rate * static_cast<double>(call.tokens()));
  std::printf("\n");
  std::printf("peak memory  %.1f MB\n", static_cast<double>(usage.ru_maxrss) * 1024 / 1e6);
}

void profile(const CallOptions& call_options, const MeasureOptions& options) {
  if (options.cores != 0) return profile_on_ideal_cores(call_options, options);
  const auto model = Model::load(call_options.model, {call_options.threads});
  Measured call(model, call_options);
  call.run();
  std::map<const stored::Launch*, Site> sites;
  std::vector<LaunchRecord> last_call;
  call.session().observe([&](const LaunchRecord& record) {
    Site& site = sites[record.launch];
    site.launch = last_call.emplace_back(record).launch;
    site.seconds.push_back(record.seconds);
    site.operations += static_cast<double>(record.operations);
    site.bytes += static_cast<double>(record.bytes);
  });
  const auto calls =
      static_cast<double>(repeat(call, options.seconds, [&] { last_call.clear(); }).size());
  if (!options.trace.empty()) write_trace(options.trace, *model, last_call);

  // Medians, so that an interruption is not blamed on the kernel that it happened to hit.
  std::multimap<double, const Site*, std::greater<>> by_time;
  double total = 0;
  for (const auto& [launch, site] : sites) {
    total +=
        by_time
            .emplace(percentile(site.seconds, 50) * static_cast<double>(site.seconds.size()), &site)
            ->first;
  }
  std::printf("%s\n%.3f ms in %zu launches; ", call.describe_inputs().c_str(), total / calls * 1e3,
              last_call.size());
  Roofline limits;
  if (model->resident().device().is_host()) {
    limits = measure_roofline(parse_targets(model->variant().target()->string_view())[0],
                              model->threads());
    std::printf("the limits with %d threads are %.0f GFLOP/s and %.1f GB/s", model->threads(),
                limits.operations_on(DType::F32) / 1e9, limits.bytes_per_second / 1e9);
    for (const auto& [type, limit] : limits.operations_per_second) {
      const auto has_it = [&](const auto& each) { return factors_of(*each.first) == type; };
      if (type == DType::F32 || std::ranges::none_of(sites, has_it)) continue;
      std::printf(", and %.0f GOP/s in %s", limit / 1e9, cat(long_name(type)).c_str());
    }
    std::printf("\n\n");
  } else {
    std::printf("calls of libraries are left out, and the device's limits are not measured\n\n");
  }
  const auto share = [](double rate, double limit) {
    return limit == 0 ? "-" : cat(std::round(100 * rate / limit), "%");
  };
  std::printf("%9s %6s %8s %5s %7s %5s  %-20s %s\n", "ms", "share", "GFLOP/s", "limit", "GB/s",
              "limit", "kernel", "origin");
  for (const auto& [seconds, site] : by_time) {
    const double operations = site->operations / seconds, bytes = site->bytes / seconds;
    std::printf("%9.3f %5.1f%% %8.1f %5s %7.1f %5s  %-20s %s\n", seconds / calls * 1e3,
                100 * seconds / total, operations / 1e9,
                share(operations, limits.operations_on(factors_of(*site->launch))).c_str(),
                bytes / 1e9, share(bytes, limits.bytes_per_second).c_str(),
                kernel_of(*model, *site->launch).c_str(),
                printable(origin_of(*site->launch)).c_str());
  }
}

}  // namespace flambeau
