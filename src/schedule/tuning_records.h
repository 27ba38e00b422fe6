// Tuning records: what `flambeau tune` found. docs/performance.md states the file's format.
#pragma once

#include <filesystem>
#include <set>

#include "base/target.h"
#include "schedule/knobs.h"

namespace flambeau {

struct TuningRecord {
  Knobs::Settings settings;
  std::set<std::pair<std::string, int64_t>> tried;
};

class TuningRecords {
 public:
  /// Throws a FormatError.
  static TuningRecords read(const std::filesystem::path& path);
  /// Replaces the file whole, or not at all.
  void write(const std::filesystem::path& path) const;

  /// `kernel` is the text of its body, so a record serves every model that has that kernel.
  TuningRecord& at(const Target& target, std::string_view kernel);
  Knobs knobs_for(const Target& target, std::string_view kernel) const;

 private:
  std::map<std::pair<std::string, std::string>, TuningRecord> records_;
};

}  // namespace flambeau
