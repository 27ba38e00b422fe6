// Continuous batching: requests join and leave one batch, which takes a step at a time.
//   admit     requests in their order, while the pages of all that run fit in the cache
//   preempt   the youngest when they no longer do. It waits again, and is later computed anew.
//             A caller that runs many requests also gives way to one that runs fewer
//   plan      a token and perhaps a draft for each reply, and a chunk of the prompts that the
//             prefix cache does not have
//   step      the model, once for all
//   sample    while the draft proves right, and roll back the rest of it
// A token's logits have the same bits in any step, so none of this changes a reply.
#pragma once

#include <deque>
#include <set>

#include "generate/prefix_cache.h"
#include "generate/request.h"

namespace flambeau {

struct EngineStatistics {
  /// While nothing runs, each page is free or holds a prefix.
  int64_t pages = 0, free_pages = 0, prefix_pages = 0;
  int64_t running = 0, waiting = 0;
  // Since the engine was made.
  int64_t steps = 0, prompt_tokens = 0, reused_tokens = 0, new_tokens = 0;
  int64_t drafted_tokens = 0, accepted_tokens = 0, preemptions = 0;
};

/// A request, with how far it has come.
struct Generation {
  Generation(Prompt prompt, RequestOptions given);

  int64_t size() const { return std::ssize(tokens); }
  int64_t tokens_to_come() const { return options.max_new_tokens - sampler.count(); }

  std::shared_ptr<Request> request = std::make_shared<Request>();
  RequestOptions options;
  Ints tokens;  ///< The prompt, and the reply so far.
  Source source;
  Sampler sampler;
  int64_t scaled_for;  ///< See Decoder::Row.
  int64_t reused_tokens = 0;
  // While it runs.
  int64_t sequence = -1, source_sequence = -1;
  PrefixCache::Cursor cursor{0};
  /// For a model with a window: the last pages before the cursor, as far as they are the reply's.
  std::deque<PrefixCache::Key> reply_pages;
};
using Generations = std::list<Generation>;

/// It serves one thread at a time, but for the functions that are const.
class Batcher {
 public:
  Batcher(std::shared_ptr<const Model> model, int64_t cache_bytes);

  const Decoder& decoder() const { return decoder_; }
  int64_t pages() const { return pages_; }
  /// The most that it holds at once, until so many of its tokens are computed.
  int64_t pages_needed(const Generation& g, int64_t tokens) const;

  /// The most tokens of one sequence that a step may take, if a window is to fit in the cache.
  int64_t longest_chunk() const;

  void add(Generations arrivals);
  void step();
  /// Frees the pages of those that have finished, or were cancelled.
  void drop_finished();
  EngineStatistics statistics();

 private:
  /// What the rows of a step have taken so far.
  struct Plan {
    std::vector<Generation*> members = {};
    std::vector<Decoder::Row> rows = {};
    int64_t prompt_tokens = 0, drafted = 0, new_pages = 0;
    std::set<PrefixCache::Key> begun = {};  ///< The next page of each prompt in it.
  };

  void fit_in_cache();
  void start(Generation& g);
  void stop(Generation& g);
  PrefixCache::Cursor root_of(const Generation& g) const;
  int64_t computed(const Generation& g) const { return allocator_.at(g.sequence).length; }
  /// The length at which it must be computed again from its start, if it is still to reach one.
  int64_t restart_length(const Generation& g) const;
  bool may_reuse_next_page(const Generation& g) const;
  void reuse_prefix(Generation& g);
  void add_row(Generation& g, Plan& plan);
  void sample(Generation& g, const Decoder::Row& row, std::span<float> logits);
  void keep_full_pages(Generation& g);

  Decoder decoder_;
  const stored::GenerationT& model_;
  int64_t pages_;
  ObjectRef cache_;
  BlockAllocator& allocator_;
  PrefixCache prefixes_;
  Generations running_, waiting_;  ///< The oldest first.
  EngineStatistics counts_;
};

}  // namespace flambeau
