// A session that any number of threads may call. If the model has no state, calls run concurrently,
// each in its own working memory. If it has state or draws random numbers, they run one at a time.
#pragma once

#include <condition_variable>
#include <list>

#include "runtime/vm/session.h"

namespace flambeau {

class SharedSession {
 public:
  explicit SharedSession(std::shared_ptr<const Model> model);

  /// Gives `action` a session that no other thread is using. `interrupt` may throw to stop the
  /// wait for one, or the calls that `action` makes.
  void use(const std::function<void(Session&)>& action, const Session::Interrupt& interrupt = {});
  /// Frees the working memory that no call is using.
  void trim();
  /// As Session::set_stream, for the calls of all threads.
  void set_stream(void* stream);

 private:
  std::shared_ptr<const Model> model_;
  bool takes_turns_;
  std::mutex mutex_;
  std::condition_variable returned_;
  std::list<Session> idle_;  ///< The most recently used comes first, since it is warm.
  void* stream_ = nullptr;
};

}  // namespace flambeau
