// The choices that a generator leaves open to tuning.
#pragma once

#include <map>
#include <string>

#include "base/containers.h"

namespace flambeau {

/// No knob changes the order of a sum, so every setting gives bit-identical results.
class Knobs {
 public:
  using Settings = std::map<std::string, int64_t>;

  explicit Knobs(Settings settings = {}) : settings_(std::move(settings)) {}

  /// The knob's setting if that is one of `choices`, and otherwise `usual`.
  int64_t choose(const std::string& name, int64_t usual, Ints choices) {
    const auto setting = settings_.find(name);
    const bool is_set = setting != settings_.end() && contains(choices, setting->second);
    const int64_t chosen = is_set ? setting->second : usual;
    std::erase(choices, chosen);
    alternatives_[name] = std::move(choices);
    return chosen;
  }

  /// For each knob that has been read, the choices that were not taken.
  const std::map<std::string, Ints>& alternatives() const { return alternatives_; }

 private:
  Settings settings_;
  std::map<std::string, Ints> alternatives_;
};

}  // namespace flambeau
