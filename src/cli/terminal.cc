#include "cli/terminal.h"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <iostream>
#include <thread>

#include "base/file.h"
#include "base/text.h"

namespace flambeau {
namespace {

constexpr std::string_view kWipeLine = "\r\033[K";
constexpr size_t kBarWidth = 30;
constexpr std::chrono::milliseconds kRedrawTime{100};

bool is_on_terminal() { return isatty(STDERR_FILENO) != 0; }

void end_on_first(sigset_t signals) {
  int signal = 0;
  sigwait(&signals, &signal);
  TemporaryFile::remove_all();
  if (is_on_terminal()) std::cerr << kWipeLine;
  // Ending by the signal tells a shell to stop its script too.
  pthread_sigmask(SIG_UNBLOCK, &signals, nullptr);
  std::raise(signal);
}

}  // namespace

ProgressBar::ProgressBar() : is_shown_(is_on_terminal()) {}

ProgressBar::~ProgressBar() {
  if (is_shown_) std::cerr << kWipeLine;
}

void ProgressBar::show(std::string_view work, double done) {
  if (!is_shown_) return;
  const auto now = std::chrono::steady_clock::now();
  if (work == work_ && now - drawn_ < kRedrawTime) return;
  work_ = work;
  drawn_ = now;
  const auto filled = static_cast<size_t>(std::clamp(done, 0.0, 1.0) * kBarWidth);
  std::cerr << cat(kWipeLine, '[', std::string(filled, '#'), std::string(kBarWidth - filled, ' '),
                   "] ", work);
}

void clean_up_on_signals() {
  std::signal(SIGXFSZ, SIG_IGN);  // A file past its quota is then an error like a full disk.
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction inherited{};
    sigaction(signal, nullptr, &inherited);
    if (inherited.sa_handler != SIG_IGN) sigaddset(&signals, signal);
  }
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::thread(end_on_first, signals).detach();
}

std::string printable(std::string text) {
  std::ranges::replace_if(
      text, [](unsigned char c) { return (c < ' ' && c != '\n') || c == 0x7F; }, ' ');
  return text;
}

}  // namespace flambeau
