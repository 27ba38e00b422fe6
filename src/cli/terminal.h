// Terminal handling: a progress bar, which is hidden in a pipe, and a clean exit on Ctrl-C.
#pragma once

#include <chrono>
#include <string>

#include "base/progress.h"

namespace flambeau {

class ProgressBar {
 public:
  ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  /// Wipes the bar.
  ~ProgressBar();

  /// `done` runs from 0 to 1. It is cheap to call often.
  void show(std::string_view work, double done);
  /// Valid while this object lives.
  Progress reporter() {
    return {[this](std::string_view work, double done) { show(work, done); }};
  }

 private:
  bool is_shown_;
  std::string work_;
  std::chrono::steady_clock::time_point drawn_;
};

/// Makes a signal that ends the process remove its unfinished files first. Call it before any
/// thread is started.
void clean_up_on_signals();

/// Replaces each control character but newline with a space, so that a name from a model cannot
/// send escape sequences to the terminal.
std::string printable(std::string text);

}  // namespace flambeau
