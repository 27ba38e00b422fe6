#include "tools/tune/tune.h"

#include "driver/artifact_writer.h"
#include "schedule/schedule.h"
#include "tools/tune/spot_check.h"

namespace flambeau {
namespace {

/// A smaller gain may be noise.
constexpr double kLeastGain = 1.02;
/// A race, which times two builds against each other, has at least this many calls of each, and
/// lasts at least this many seconds.
constexpr int kFewestCalls = 9;
constexpr double kShortestRace = 0.5;

using Change = std::pair<std::string, int64_t>;
/// Kernels are identified by the text of their bodies.
template <class T>
using ByKernel = std::map<std::string, T>;

/// The model, with one setting of every knob.
struct Build {
  KernelSet kernels;
  ByKernel<Function> bodies;
  ByKernel<Knobs> knobs;
  std::unique_ptr<Session> session;
};

/// How many times faster the second side was, in each pair of calls.
struct Race {
  ByKernel<std::vector<double>> kernels;
  std::vector<double> whole;
};

class Tuner {
 public:
  Tuner(Module module, const CompileOptions& options, int threads, const Workload& workload,
        TuningRecords& records, TunedScheduler scheduler)
      : module_(optimise(std::move(module), options)),
        target_(runnable_target(useful_targets({&module_, 1}, options))),
        threads_(threads),
        workload_(workload),
        records_(records),
        scheduler_(std::move(scheduler)),
        writer_({&module_, 1}, file_, options.precision.policy) {
    writer_.add_weights();
    best_ = build(records_);
    expected_ = outputs_of(best_);
    status_.left = count_untried();
  }

  const TuningStatus& status() const { return status_; }

  void play_round() {
    ByKernel<Change> changes;
    for (const auto& [kernel, knobs] : best_.knobs) {
      if (const auto left = untried(kernel); !left.empty()) changes.emplace(kernel, left[0]);
    }
    for (const auto& [kernel, change] : changes) records_.at(target_, kernel).tried.insert(change);
    status_.tried += std::ssize(changes);
    try_changes(std::move(changes));
    status_.left = count_untried();
  }

 private:
  static Target runnable_target(const std::vector<Target>& targets) {
    for (const Target& target : targets) {
      if (target.is_gpu() || host_supports(target.name)) return target;
    }
    throw UnsupportedError("this processor cannot run that target, so it cannot tune for it");
  }

  std::vector<Change> untried(const std::string& kernel) {
    std::vector<Change> left;
    for (const auto& [knob, values] : best_.knobs.at(kernel).alternatives()) {
      for (const int64_t value : values) {
        if (!records_.at(target_, kernel).tried.contains({knob, value})) {
          left.emplace_back(knob, value);
        }
      }
    }
    return left;
  }

  int64_t count_untried() {
    int64_t count = 0;
    for (const auto& [kernel, knobs] : best_.knobs) count += std::ssize(untried(kernel));
    return count;
  }

  TuningRecords with(const ByKernel<Change>& changes) const {
    TuningRecords changed = records_;
    for (const auto& [kernel, change] : changes) {
      changed.at(target_, kernel).settings[change.first] = change.second;
    }
    return changed;
  }

  Build build(const TuningRecords& records) {
    Build made;
    made.kernels = writer_.add_variant(target_, [&](const Function& body) {
      const std::string kernel = print(body);
      made.bodies.emplace(kernel, body);
      return scheduler_(body, target_, made.knobs[kernel] = records.knobs_for(target_, kernel));
    });
    writer_.finish();
    made.session = std::make_unique<Session>(std::make_shared<const Model>(file_.map(), threads_));
    return made;
  }

  std::vector<OutputTensor> call(Build& build, const Session::Observer& observer) const {
    Session& session = *build.session;
    session.reset();
    session.observe(observer);
    return workload_(session);
  }

  std::vector<uint64_t> outputs_of(Build& build, const Session::Observer& observer = {}) const {
    return mapped(call(build, observer), [](const OutputTensor& y) { return checksum(y.bytes()); });
  }

  /// The model's outputs must stay bit-identical. On a CPU, each changed kernel is also compared
  /// with the reference schedule.
  bool is_right(Build& trial, const ByKernel<Change>& changes) {
    if (target_.is_gpu()) return outputs_of(trial) == expected_;
    std::set<std::string> seen;
    bool passes = true;
    const auto check = [&](const LaunchRecord& launch) {
      const int position = launch.launch->kernel();
      const std::string& kernel = trial.kernels.key_of(position);
      if (!changes.contains(kernel) || !seen.insert(kernel).second) return;
      const auto& entry =
          checks_.try_emplace(kernel, trial.bodies.at(kernel), target_).first->second;
      passes &= entry.passes(trial.kernels.all()[position], *launch.call);
    };
    return outputs_of(trial, check) == expected_ && passes;
  }

  /// If any change is wrong, tries each half by itself, so that the right ones are not lost.
  void try_changes(ByKernel<Change> changes) {
    Build trial = build(with(changes));
    if (!is_right(trial, changes)) {
      if (changes.size() == 1) {
        ++status_.wrong;
        return;
      }
      const auto middle = std::next(changes.begin(), std::ssize(changes) / 2);
      try_changes({changes.begin(), middle});
      return try_changes({middle, changes.end()});
    }
    const Race result = race(best_, trial);
    std::erase_if(changes, [&](const auto& entry) {
      const auto gains = result.kernels.find(entry.first);
      return gains == result.kernels.end() || percentile(gains->second, 25) < kLeastGain;
    });
    if (!changes.empty()) adopt_if_faster(changes);
  }

  ByKernel<double> time(Build& build) const {
    std::vector<double> seconds(build.kernels.all().size());
    call(build,
         [&](const LaunchRecord& launch) { seconds[launch.launch->kernel()] += launch.seconds; });
    ByKernel<double> named;
    for (int i = 0; std::cmp_less(i, seconds.size()); ++i) {
      if (seconds[i] > 0) named.emplace(build.kernels.key_of(i), seconds[i]);
    }
    return named;
  }

  /// The sides take turns, since a machine's speed drifts.
  Race race(Build& first, Build& second) const {
    Race result;
    const auto start = std::chrono::steady_clock::now();
    while (std::ssize(result.whole) < kFewestCalls ||
           std::chrono::steady_clock::now() - start <
               std::chrono::duration<double>(kShortestRace)) {
      const ByKernel<double> before = time(first);
      ByKernel<double> after = time(second);
      double old_total = 0, new_total = 0;
      for (const auto& [kernel, seconds] : before) {
        if (!after.contains(kernel)) continue;
        result.kernels[kernel].push_back(seconds / after[kernel]);
        old_total += seconds;
        new_total += after[kernel];
      }
      result.whole.push_back(new_total > 0 ? old_total / new_total : 1);
    }
    return result;
  }

  void adopt_if_faster(const ByKernel<Change>& changes) {
    const TuningRecords changed = with(changes);
    Build better = build(changed);
    outputs_of(better);  // A warm-up call.
    const double gain = percentile(race(best_, better).whole, 50);
    if (gain <= 1) return;
    records_ = changed;
    best_ = std::move(better);
    status_.speedup *= gain;
  }

  Module module_;
  Target target_;
  int threads_;
  const Workload& workload_;
  TuningRecords& records_;
  TunedScheduler scheduler_;
  OutputFile file_;
  ArtifactWriter writer_;
  Build best_;
  std::vector<uint64_t> expected_;
  ByKernel<SpotCheck> checks_;
  TuningStatus status_;
};

}  // namespace

void tune(Module module, const CompileOptions& options, int threads, const Workload& workload,
          TuningRecords& records, const std::function<bool(const TuningStatus&)>& go_on,
          const TunedScheduler& scheduler) {
  Tuner tuner(std::move(module), options, threads, workload, records, scheduler);
  while (go_on(tuner.status()) && tuner.status().left > 0) tuner.play_round();
}

}  // namespace flambeau
