// Reports of how far long work has come.
#pragma once

#include <cstddef>
#include <functional>
#include <string_view>

namespace flambeau {

/// Is told, often and on the calling thread, how far long work has come. It may throw to stop it.
struct Progress {
  std::function<void(std::string_view work, double done)> report;

  void operator()(std::string_view work, size_t done = 0, size_t all = 1) const {
    if (report) report(work, static_cast<double>(done) / static_cast<double>(all));
  }
};

}  // namespace flambeau
