#include "cli/tune.h"

#include <iomanip>
#include <iostream>

#include "cli/terminal.h"
#include "tools/tune/tune.h"

namespace flambeau {
namespace {

std::string describe(const TuningStatus& status) {
  return cat(status.tried, " candidates tried, ", status.left, " left; ", std::fixed,
             std::setprecision(2), status.speedup, "x as fast");
}

}  // namespace

void tune(const CallOptions& call, const CompileOptions& compiler, const TuneOptions& options) {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point start = Clock::now();
  TuningRecords records;
  if (std::filesystem::exists(options.records)) records = TuningRecords::read(options.records);

  TuningStatus last;
  {
    ProgressBar bar;
    bar.show("compiling", 0);
    tune(read_module(call.model, parse_shapes(call.shapes)), compiler, call.threads,
         workload_of(call), records, [&](const TuningStatus& status) {
           records.write(options.records);
           last = status;
           const double spent = std::chrono::duration<double>(Clock::now() - start).count();
           const auto all = static_cast<double>(std::max<int64_t>(status.tried + status.left, 1));
           bar.show(describe(status),
                    std::max(spent / options.seconds, static_cast<double>(status.tried) / all));
           return spent < options.seconds;
         });
  }
  std::cout << describe(last) << (last.left > 0 ? ". Run this again to go on.\n" : ".\n");
  require(last.wrong == 0, last.wrong,
          " candidates gave a wrong result; the records are without them, but please report this");
}

}  // namespace flambeau
