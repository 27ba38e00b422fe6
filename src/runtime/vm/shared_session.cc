#include "runtime/vm/shared_session.h"

#include <malloc.h>

namespace flambeau {
namespace {

bool calls_depend_on_earlier_ones(const Model& model) {
  const auto& functions = *model.variant().functions();
  const auto draws = [](const stored::Function* each) { return draws_random_numbers(*each); };
  return model.has_state() || std::any_of(functions.begin(), functions.end(), draws);
}

}  // namespace

SharedSession::SharedSession(std::shared_ptr<const Model> model)
    : model_(std::move(model)), takes_turns_(calls_depend_on_earlier_ones(*model_)) {
  idle_.emplace_back(model_);
}

void SharedSession::use(const std::function<void(Session&)>& action,
                        const Session::Interrupt& interrupt) {
  constexpr std::chrono::milliseconds kBetweenPolls(2);
  std::list<Session> own;
  std::unique_lock lock(mutex_);
  const auto is_free = [&] { return !takes_turns_ || !idle_.empty(); };
  if (!interrupt) returned_.wait(lock, is_free);
  for (; interrupt; returned_.wait_for(lock, kBetweenPolls)) {
    interrupt();
    if (is_free()) break;
  }
  if (!idle_.empty()) own.splice(own.end(), idle_, idle_.begin());
  void* const stream = stream_;
  lock.unlock();

  const auto give_back = [&](std::list<Session>* used) {
    const std::scoped_lock again(mutex_);
    idle_.splice(idle_.begin(), *used);
    returned_.notify_all();  // The one that would be woken may be about to give up.
  };
  const std::unique_ptr<std::list<Session>, decltype(give_back)> at_end(&own, give_back);
  if (own.empty()) own.emplace_back(model_);
  own.front().set_stream(stream);
  own.front().set_interrupt(interrupt);
  action(own.front());
}

void SharedSession::trim() {
  {
    const std::scoped_lock lock(mutex_);
    while (idle_.size() > 1) idle_.pop_back();
    for (Session& session : idle_) session.trim();
  }
  malloc_trim(0);
}

void SharedSession::set_stream(void* stream) {
  model_->resident().device().on_stream(stream);  // It throws if the stream cannot be used.
  const std::scoped_lock lock(mutex_);
  stream_ = stream;
}

}  // namespace flambeau
