// The engine that generates for all the callers of one language model.
//
// It has no thread of its own. Callers take turns to run a step, and each step serves them all. So
// the engine does nothing while nobody waits for it, and there is nothing to shut down.
#pragma once

#include <condition_variable>

#include "generate/batcher.h"

namespace flambeau {

/// Any number of threads may use it at once.
class Engine {
 public:
  /// With zero bytes, the cache has its default size.
  Engine(std::shared_ptr<const Model> model, int64_t cache_bytes);

  const std::shared_ptr<const Model>& model() const { return model_; }
  const Decoder& decoder() const { return batcher_.decoder(); }

  /// The options with the checkpoint's own settings.
  RequestOptions default_options() const;
  /// For an encoder-decoder, the prompt is the encoder's input. Throws an InputError if the prompt
  /// or an option is invalid, or if the request could not fit in the cache even alone.
  std::shared_ptr<Request> submit(Ints prompt, const RequestOptions& options,
                                  std::vector<Image> images = {});
  std::shared_ptr<Request> submit(Prompt prompt, const RequestOptions& options);
  /// The most new tokens that fit after a prompt of this length, in both the context and the cache.
  int64_t room_after(int64_t prompt_tokens) const;

  /// Runs a step, or waits for the one that another thread is running. Returns whether any request
  /// is left.
  bool step();
  /// Runs steps until the request has new output, and returns that output.
  Request::OutputDelta next(Request& request);
  /// The request's pages are freed by the end of the current step, or at once if none is running.
  void cancel(Request& request);

  EngineStatistics statistics() const;

 private:
  void check(const Job& job) const;
  /// Uses the batcher with the lock released.
  void take_turn(std::unique_lock<std::mutex>& lock, bool steps);

  std::shared_ptr<const Model> model_;
  Batcher batcher_;  ///< Only the thread whose turn it is may change it.
  mutable std::mutex mutex_;
  std::condition_variable turn_ended_;
  bool is_in_turn_ = false, has_cancelled_ = false;
  Jobs arrivals_;
  EngineStatistics statistics_;  ///< As of the end of the last turn.
};

}  // namespace flambeau
