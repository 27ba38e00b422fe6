#include "schedule/tuning_records.h"

#include <nlohmann/json.hpp>

#include <regex>
#include "abi/container.h"
#include "base/error.h"
#include "base/limits.h"

namespace flambeau {
namespace {

constexpr int kRecordsVersion = 1;

/// Version 1 of the records hashes a kernel's text in an older spelling of contractions. This
/// converts to that spelling, so that saved records still match.
std::string first_spelling(std::string_view kernel) {
  static const std::vector<std::pair<std::regex, const char*>> spellings{
      {std::regex(", grouped = false"), ""},
      {std::regex("= contraction(.*), grouped = true"), "= grouped_contraction$1"},
      {std::regex("= contraction(.*), left = full rows, right = full panels"),
       "= packed_matmul$1, compute = full"},
  };
  std::string text(kernel);
  for (const auto& [now, then] : spellings) text = std::regex_replace(text, now, then);
  return text;
}

std::pair<std::string, std::string> key_of(const Target& target, std::string_view kernel) {
  return {target.name, cat(std::hex, checksum(first_spelling(kernel)))};
}

}  // namespace

TuningRecords TuningRecords::read(const std::filesystem::path& path) {
  TuningRecords result;
  try {
    const Bytes file = map_file(path);
    check_json_nesting(file.view);
    const auto root = nlohmann::json::parse(file.view);
    if (const int version = root.at("flambeau_tuning"); version != kRecordsVersion) {
      throw FormatError(cat(path.string(), " holds tuning records of version ", version,
                            ", and this release reads version ", kRecordsVersion,
                            "; upgrade Flambeau"));
    }
    for (const nlohmann::json& entry : root.at("records")) {
      TuningRecord& record = result.records_[{entry.at("target"), entry.at("kernel")}];
      entry.at("settings").get_to(record.settings);
      entry.at("tried").get_to(record.tried);
    }
  } catch (const nlohmann::json::exception& error) {
    throw FormatError(cat(path.string(), " does not hold tuning records (", error.what(),
                          "); make them with `flambeau tune`"));
  }
  return result;
}

void TuningRecords::write(const std::filesystem::path& path) const {
  const auto line = [](const auto& entry) {
    const auto& [key, record] = entry;
    return nlohmann::ordered_json{
        {"target", key.first},
        {"kernel", key.second},
        {"settings", record.settings},
        {"tried", mapped(record.tried,
                         [](const auto& trial) {
                           return nlohmann::ordered_json::array({trial.first, trial.second});
                         })}}
        .dump();
  };
  write_file(path, cat(R"({"flambeau_tuning": )", kRecordsVersion, ", \"records\": [\n",
                       join(records_, ",\n", line), "\n]}\n"));
}

TuningRecord& TuningRecords::at(const Target& target, std::string_view kernel) {
  return records_[key_of(target, kernel)];
}

Knobs TuningRecords::knobs_for(const Target& target, std::string_view kernel) const {
  if (records_.empty()) return Knobs();
  const auto found = records_.find(key_of(target, kernel));
  return found == records_.end() ? Knobs() : Knobs(found->second.settings);
}

}  // namespace flambeau
