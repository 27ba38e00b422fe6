// Runs a compiled embedding model, reranker or classifier for all its callers.
//
// Texts lie end to end, so no padding is computed. The model's `main` takes these int64 inputs, and
// gives a row of floats for each text:
//   ids     [tokens]
//   types   [tokens]     each token's type id, which tells a pair's second text from its first
//   owners  [tokens]     the index of each token's text
//   spans   [tokens, 2]  the first token of that text, and the token after its last
//   pooled  [texts, 2]   the same two bounds, for the tokens that each text's row is pooled over
//
// A step takes the texts that have queued since the last one, and never waits for more. As with an
// Engine, the callers take turns to run the steps.
#pragma once

#include <condition_variable>
#include <list>
#include <mutex>

#include "runtime/vm/session.h"

namespace flambeau {

struct EncoderText {
  Ints ids;
  Ints types = {};       ///< Empty for zeros.
  int64_t unpooled = 0;  ///< The leading tokens that pooling leaves out.
};

/// Any number of threads may use it at once.
class Encoder {
 public:
  /// One caller's texts, and their rows.
  class Request {
   public:
    bool has_finished() const { return has_finished_; }
    /// Once it has finished. If it failed, this throws its error.
    std::span<const float> rows() const;
    int64_t size() const { return std::ssize(texts_); }
    void cancel() { is_cancelled_ = true; }

   private:
    friend Encoder;
    std::vector<EncoderText> texts_;
    size_t taken_ = 0;  ///< The texts that a step has taken.
    std::vector<float> rows_;
    std::exception_ptr failure_;
    std::atomic<bool> has_finished_ = false, is_cancelled_ = false;
  };

  /// Unless the model `packs`, a step has only one text.
  Encoder(std::shared_ptr<const Model> model, bool packs);

  /// Throws an InputError if there is no text, or if one is empty.
  std::shared_ptr<Request> submit(std::vector<EncoderText> texts);
  /// Runs a step, or waits for the one that another thread is running. Returns whether any request
  /// is left.
  bool step();

  struct Statistics {
    int64_t waiting = 0, steps = 0, tokens = 0;
  };
  Statistics statistics() const;

 private:
  /// A request, and the index of one of its texts.
  using Batch = std::vector<std::pair<std::shared_ptr<Request>, size_t>>;
  Batch take_batch();
  OutputTensor run(const Batch& batch);
  void deliver(const Batch& batch);

  Session session_;  ///< Only the thread whose turn it is may use it.
  bool packs_;
  mutable std::mutex mutex_;
  std::condition_variable turn_ended_;
  bool is_in_turn_ = false;
  std::list<std::shared_ptr<Request>> queue_;  ///< The requests that have texts left.
  Statistics counts_;
};

}  // namespace flambeau
