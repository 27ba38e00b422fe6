// A request to the engine: its options, and the output that its caller has yet to read.
#pragma once

#include <exception>
#include <mutex>
#include <utility>

#include "generate/decoder.h"
#include "generate/sampler.h"

namespace flambeau {

/// docs/llm.md describes each option.
struct RequestOptions : Sampling {
  int64_t max_new_tokens = 64;
  std::optional<Ints> stop_tokens = std::nullopt;  ///< By default, the model's.
  int64_t max_batch = 32;                          ///< It waits while this many others run.
  int64_t prefill_chunk = 512;  ///< A step's budget of prompt tokens, shared with other requests.
  bool speculate = true;
  /// Gives each of the prompt's tokens but the first its log-probabilities too, as `logprobs` says.
  bool prompt_logprobs = false;
  std::string cache_salt = {};
  /// Requests with the same nonzero value belong to one caller. Callers share the batch and the
  /// cache evenly, however many requests each has.
  int64_t caller = 0;

  /// The beams are for greedy decoding, so sampling or a constraint turns them off.
  bool searches_beams() const { return decoding.num_beams > 1 && temperature == 0 && !constraint; }
};

struct Prompt {
  Ints tokens;
  Source source = {};  ///< For an encoder-decoder.
  std::shared_ptr<const PromptImages> images = nullptr;
};

enum class Finish : uint8_t { NotYet, Stop, Length, Cancelled, Failed };

/// Any thread may use it. Once it has finished, `add` and `end` have no effect.
class Request {
 public:
  struct OutputDelta {
    std::vector<Token> tokens = {};
    Finish finish = Finish::NotYet;
    int64_t reused_tokens = 0;  ///< Prompt tokens that came from the prefix cache.
  };

  /// Returns the output since the last call, up to `most` tokens. If the request failed, throws its
  /// error once all its tokens have been taken.
  OutputDelta take(int64_t most = INT64_MAX) {
    const std::scoped_lock lock(mutex_);
    if (failure_ && unread_.tokens.empty()) std::rethrow_exception(failure_);
    const auto end = unread_.tokens.begin() + std::min(most, std::ssize(unread_.tokens));
    std::vector taken(std::move_iterator(unread_.tokens.begin()), std::move_iterator(end));
    unread_.tokens.erase(unread_.tokens.begin(), end);
    const bool has_more = failure_ || !unread_.tokens.empty();
    return {std::move(taken), has_more ? Finish::NotYet : unread_.finish, unread_.reused_tokens};
  }
  bool has_output() const {
    const std::scoped_lock lock(mutex_);
    return !unread_.tokens.empty() || unread_.finish != Finish::NotYet;
  }
  bool has_finished() const {
    const std::scoped_lock lock(mutex_);
    return unread_.finish != Finish::NotYet;
  }

  void add(Token token, Finish finish, int64_t reused_tokens) {
    const std::scoped_lock lock(mutex_);
    if (unread_.finish != Finish::NotYet) return;
    unread_.tokens.push_back(std::move(token));
    unread_.finish = finish;
    unread_.reused_tokens = reused_tokens;
  }
  void add_prompt_token(Token token) {
    const std::scoped_lock lock(mutex_);
    prompt_.push_back(std::move(token));
  }
  /// For `prompt_logprobs`. They are all there once the request has any output.
  std::vector<Token> take_prompt_tokens() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(prompt_, {});
  }
  void end(Finish finish, const std::exception_ptr& failure = nullptr) {
    const std::scoped_lock lock(mutex_);
    if (unread_.finish != Finish::NotYet) return;
    unread_.finish = finish;
    failure_ = failure;
  }

 private:
  mutable std::mutex mutex_;
  OutputDelta unread_;
  std::vector<Token> prompt_;
  std::exception_ptr failure_;
};

}  // namespace flambeau
