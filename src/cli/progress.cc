#include "cli/progress.h"

#include <unistd.h>

#include <algorithm>
#include <iostream>

namespace flambeau {
namespace {

constexpr const char* kWipeLine = "\r\033[K";
constexpr size_t kBarWidth = 30;

}  // namespace

Progress::~Progress() {
  if (is_shown_) std::cerr << kWipeLine;
}

void Progress::show(double done, const std::string& text) {
  is_shown_ = isatty(STDERR_FILENO) != 0;
  if (!is_shown_) return;
  const auto filled = static_cast<size_t>(std::clamp(done, 0.0, 1.0) * kBarWidth);
  std::cerr << kWipeLine << '[' << std::string(filled, '#') << std::string(kBarWidth - filled, ' ')
            << "] " << text;
}

}  // namespace flambeau
