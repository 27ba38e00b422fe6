// A bar on a terminal, and nothing in a pipe.
#pragma once

#include <string>

namespace flambeau {

class Progress {
 public:
  Progress() = default;
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  /// Wipes the bar.
  ~Progress();

  /// `done` runs from 0 to 1.
  void show(double done, const std::string& text);

 private:
  bool is_shown_ = false;
};

}  // namespace flambeau
