// Progress reports for long work.
#pragma once

#include <cstddef>
#include <functional>
#include <string_view>

namespace flambeau {

/// A callback, called often on the caller's thread with the fraction done. It may throw to cancel.
struct Progress {
  std::function<void(std::string_view work, double done)> report;

  void operator()(std::string_view work, size_t done = 0, size_t all = 1) const {
    if (report) report(work, static_cast<double>(done) / static_cast<double>(all));
  }
};

}  // namespace flambeau
