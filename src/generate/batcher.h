// Continuous batching: requests join and leave one batch, which advances a step at a time.
//   admit     requests in order, while the pages of all running requests fit in the cache
//   preempt   the newest request when they no longer fit. It is requeued, and later recomputed.
//             A caller that runs many requests also gives way to one that runs fewer
//   plan      one token and perhaps a draft for each reply, or a token for each beam, and a chunk
//             of the prompt tokens that the prefix cache does not have (chunked prefill)
//   step      the model once, for the whole batch
//   sample    the rows in parallel: tokens while they match the draft. The rest is rolled back
// A token's logits are bitwise identical in any batch, so none of this changes a reply.
#pragma once

#include <set>

#include "generate/beam_search.h"
#include "generate/cache_manager.h"

namespace flambeau {

struct EngineStatistics : CacheStatistics {
  int64_t running = 0, waiting = 0;
  // Since the engine was made.
  int64_t steps = 0, prompt_tokens = 0, reused_tokens = 0, new_tokens = 0;
  int64_t drafted_tokens = 0, accepted_tokens = 0, preemptions = 0;
};

/// A request, with its progress.
struct Job {
  Job(Prompt prompt, RequestOptions given);
  Job(const Job&) = delete;  // Its parts refer to its options.
  Job& operator=(const Job&) = delete;

  /// A beam search delivers its reply only at the end, but its beams' tokens count here.
  int64_t size() const { return std::ssize(is_branched() ? search->running()[0].tokens : tokens); }
  int64_t tokens_to_come() const { return options.max_new_tokens - (size() - prompt_tokens); }
  bool is_branched() const { return !lease.forks.empty() && search && !search->running().empty(); }
  /// The tokens, as the prefix cache knows them.
  const Ints& keys();

  std::shared_ptr<Request> request = std::make_shared<Request>();
  RequestOptions options;
  Ints tokens;  ///< The prompt, and the reply so far.
  Source source;
  std::shared_ptr<const PromptImages> images;
  Ints keys_with_images;
  int64_t prompt_tokens;
  Sampler sampler;
  Rules rules;
  std::unique_ptr<BeamSearch> search;  ///< Null unless it has beams, and has started.
  int64_t scaled_for;                  ///< See Decoder::Row.
  int64_t reused_tokens = 0;
  int64_t unscored;  ///< The last tokens of the prompt that still lack their log-probabilities.
  CacheManager::Lease lease;  ///< Valid while the job runs.
};
using Jobs = std::list<Job>;

/// Only one thread may use it at a time, except for the const functions.
class Batcher {
 public:
  Batcher(std::shared_ptr<const Model> model, int64_t cache_bytes);

  const Decoder& decoder() const { return decoder_; }
  const CacheManager& cache() const { return cache_; }
  /// What the job needs of the cache until `tokens` of its tokens are computed.
  CacheManager::Demand demand_of(const Job& job, int64_t tokens) const;

  void add(Jobs arrivals);
  void step();
  /// Removes the requests that have finished or were cancelled, and frees their pages.
  void drop_finished();
  EngineStatistics statistics();

 private:
  /// A job's part in a step. Of its `wanted` rows of logits, all but the first check a draft,
  /// unless the job has beams. Before them come the rows that score the prompt's tokens.
  struct Member {
    Job* job;
    int64_t wanted;
    Ints draft = {};
    int64_t scored = 0;
  };
  /// The rows planned for a step so far, and the tokens that they use.
  struct Plan {
    std::vector<Member> members = {};
    std::vector<Decoder::Row> rows = {};
    int64_t prompt_tokens = 0, drafted = 0;
    std::set<PrefixCache::Key> begun = {};  ///< The next page that each planned prompt computes.
  };

  void fit_in_cache();
  void start(Job& job);
  /// The length at which RoPE's scaling changes and the job must be recomputed, or else INT64_MAX.
  int64_t restart_length(const Job& job) const;
  void add_row(Job& job, Plan& plan);
  static void add_beams(Job& job, Plan& plan);
  /// Returns how many tokens each member has added to its reply.
  Ints sample_all(const Plan& plan, std::span<float> logits) const;
  /// Returns the rest of the logits.
  std::span<float> score_prompt(const Member& member, std::span<float> logits) const;
  void sample(const Member& member, std::span<float> logits) const;
  static void search(Job& job, std::span<const float> logits);
  /// Brings the cache into line with the `taken` tokens that the step has added to a reply.
  void settle(const Member& member, int64_t taken);

  Decoder decoder_;
  const stored::GenerationT& model_;
  CacheManager cache_;
  Jobs running_, waiting_;  ///< The oldest first.
  EngineStatistics counts_;
};

}  // namespace flambeau
