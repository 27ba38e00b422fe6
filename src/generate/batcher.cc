#include "generate/batcher.h"

#include "generate/speculation.h"
#include "runtime/kv_cache/paged_cache.h"

namespace flambeau {
namespace {

/// A step of up to so many tokens takes little longer than one of a single token, since its time
/// goes to reading the weights. Drafts take only the room that is left.
constexpr int64_t kCheapTokens = 8;

/// What the cache may take of the device's memory. The rest is for the steps' own tensors.
int64_t room_for_cache(const Model& model, bool is_default) {
  const Device& device = model.resident().device();
  int64_t free = device.free_bytes();
  if (device.is_host() && model.file().is_mapped) free -= std::ssize(model.file().view);
  return is_default ? free / 2 : free / 10 * 9;
}

/// By default, two sequences of the length that the model was made for.
int64_t pages_in_cache(const Decoder& decoder, int64_t wanted_bytes) {
  constexpr int64_t kLeastBytes = int64_t{256} << 20, kMostBytes = int64_t{8} << 30;
  const int64_t page = std::max<int64_t>(decoder.page_bytes(), 1);
  const int64_t room = room_for_cache(decoder.model(), /*is_default=*/wanted_bytes == 0);
  if (wanted_bytes == 0) {
    const stored::GenerationT& model = decoder.settings();
    const int64_t usual = 2 * (pages_for(model.context) + pages_for(model.source_positions)) * page;
    wanted_bytes = std::clamp(usual, kLeastBytes, kMostBytes);
  }
  if (wanted_bytes < page) {
    throw InputError(
        cat("a cache of ", wanted_bytes, " bytes is too small: one page takes ", page));
  }
  require(room >= page, "out of memory: the weights leave no room for a KV cache; use quantize, ",
          "or raise the limit on memory");
  return std::min(wanted_bytes, room) / page;
}

/// What goes wrong for one request must not end the others.
void on_behalf_of(const Generation& g, const std::function<void()>& action) {
  try {
    action();
  } catch (const std::exception&) {
    g.request->end(Finish::Failed, std::current_exception());
  }
}

}  // namespace

Generation::Generation(Prompt prompt, RequestOptions given)
    : options(std::move(given)),
      tokens(std::move(prompt.tokens)),
      source(std::move(prompt.source)),
      sampler(options, tokens),
      scaled_for(size()) {}

Batcher::Batcher(std::shared_ptr<const Model> model, int64_t cache_bytes)
    : decoder_(std::move(model)),
      model_(decoder_.settings()),
      pages_(pages_in_cache(decoder_, cache_bytes)),
      cache_(decoder_.new_cache(pages_)),
      allocator_(PagedCache::Lock(cache_).allocator()),  // Nothing else has this cache.
      prefixes_(allocator_) {}

int64_t Batcher::pages_needed(const Generation& g, int64_t tokens) const {
  int64_t pages = pages_for(tokens);
  if (model_.window != 0) {
    const int64_t step = std::max(std::min(g.options.prefill_chunk, tokens), kCheapTokens);
    pages = std::min(pages, pages_for(model_.window + step) + 1);
  }
  return pages + pages_for(decoder_.length_of(g.source));
}

int64_t Batcher::longest_chunk() const {
  const int64_t room = (pages_ - 1) * kPageTokens - model_.window;
  return model_.window != 0 && room >= kCheapTokens ? room : INT64_MAX;
}

void Batcher::add(Generations arrivals) {
  for (const Generation& g : arrivals) {
    counts_.prompt_tokens += g.size() + std::ssize(g.source.tokens);
  }
  waiting_.splice(waiting_.end(), arrivals);
}

void Batcher::step() {
  drop_finished();
  fit_in_cache();
  Plan plan;
  for (Generation& g : running_) {
    if (!g.request->has_finished()) add_row(g, plan);
  }
  if (plan.rows.empty()) return;
  prefixes_.evict_until_free(plan.new_pages);
  std::span<float> logits;
  try {
    logits = decoder_.step(cache_, plan.rows);
  } catch (const std::exception&) {
    for (const Generation* g : plan.members) {
      g->request->end(Finish::Failed, std::current_exception());
    }
    return;
  }
  ++counts_.steps;
  for (size_t i = 0; i < plan.rows.size(); ++i) {
    Generation& g = *plan.members[i];
    const size_t own = plan.rows[i].wanted * model_.vocabulary;
    on_behalf_of(g, [&] {
      try {
        sample(g, plan.rows[i], logits.first(own));
      } catch (const NotFiniteError& error) {
        if (static_cast<DType>(model_.page_dtype) != DType::F16) throw;
        throw Error(cat(error.what(), "; its keys or values may be too large for a float16 KV ",
                        "cache, so compile it with cache_dtype=\"float32\""));
      }
      keep_full_pages(g);
    });
    logits = logits.subspan(own);
  }
}

void Batcher::drop_finished() {
  waiting_.remove_if([](const Generation& g) { return g.request->has_finished(); });
  for (auto g = running_.begin(); g != running_.end();) {
    const bool goes = g->request->has_finished();
    if (goes) stop(*g);
    g = goes ? running_.erase(g) : std::next(g);
  }
}

EngineStatistics Batcher::statistics() {
  counts_.pages = pages_;
  counts_.free_pages = allocator_.free_pages();
  counts_.prefix_pages = prefixes_.pages();
  counts_.running = std::ssize(running_);
  counts_.waiting = std::ssize(waiting_);
  return counts_;
}

// Shared pages count for each of their users. So whatever else the cache holds can be evicted, and
// the oldest request always goes on.
void Batcher::fit_in_cache() {
  const auto needed_now = [&](const Generation& g) {
    return pages_needed(g, g.size() + std::min(g.tokens_to_come(), kCheapTokens) - 1);
  };
  int64_t needed = 0;
  for (const Generation& g : running_) needed += needed_now(g);
  const auto running_beside = [&](const Generation& g) -> int64_t {
    if (g.options.caller == 0) return 0;
    return std::ranges::count_if(running_, [&](const Generation& other) {
      return &other != &g && other.options.caller == g.options.caller;
    });
  };
  // The youngest request of the caller that runs the most.
  const auto greediest = [&] {
    return std::prev(
        std::ranges::max_element(running_.rbegin(), running_.rend(), {}, running_beside).base());
  };
  const auto preempt = [&](Generations::iterator g) {
    needed -= needed_now(*g);
    stop(*g);
    waiting_.splice(waiting_.begin(), running_, g);
    ++counts_.preemptions;
  };
  while (needed > pages_) preempt(greediest());
  while (!waiting_.empty()) {
    const auto next = std::ranges::min_element(waiting_, {}, running_beside);
    if (std::ssize(running_) < next->options.max_batch && needed + needed_now(*next) <= pages_) {
      needed += needed_now(*next);
      running_.splice(running_.end(), waiting_, next);
      on_behalf_of(*next, [&] { start(*next); });
    } else if (!running_.empty() && running_beside(*greediest()) > running_beside(*next)) {
      preempt(greediest());
    } else {
      return;
    }
  }
}

void Batcher::start(Generation& g) {
  g.sequence = allocator_.add();
  g.cursor = root_of(g);
  g.reply_pages.clear();
  if (!decoder_.has_encoder()) return;
  g.source_sequence = allocator_.add();
  prefixes_.evict_until_free(pages_for(decoder_.length_of(g.source)));
  decoder_.encode(cache_, g.source_sequence, g.source);
}

void Batcher::stop(Generation& g) {
  prefixes_.touch(root_of(g), g.tokens);
  allocator_.remove(g.sequence);
  if (decoder_.has_encoder()) allocator_.remove(g.source_sequence);
}

PrefixCache::Cursor Batcher::root_of(const Generation& g) const {
  int64_t family = 0;
  if (model_.rotary != stored::Rotary::Fixed && g.scaled_for > model_.rotary_length) {
    family = model_.rotary == stored::Rotary::Dynamic ? g.scaled_for : 1;
  }
  return PrefixCache::root(family, g.options.cache_salt);
}

int64_t Batcher::restart_length(const Generation& g) const {
  const bool is_to_come =
      model_.rotary == stored::Rotary::LongFromStart && g.scaled_for <= model_.rotary_length;
  return is_to_come ? model_.rotary_length + 1 : INT64_MAX;
}

// The last token is always computed, for its logits. What a decoder makes of a token depends on its
// encoder's source too.
bool Batcher::may_reuse_next_page(const Generation& g) const {
  return !decoder_.has_encoder() && computed(g) == g.cursor.pages * kPageTokens &&
         computed(g) + kPageTokens < g.size();
}

void Batcher::reuse_prefix(Generation& g) {
  if (!may_reuse_next_page(g)) return;
  // It can go on from any page before which all that the next token sees is still there.
  Ints found;
  int64_t usable = 0, last_gap = -1;
  for (PrefixCache::Cursor at = g.cursor; (at.pages + 1) * kPageTokens < g.size();) {
    const std::optional<int64_t> page = prefixes_.follow(at, g.tokens);
    if (!page) break;
    if (found.emplace_back(*page) == PrefixCache::kForgotten) last_gap = at.pages - 1;
    if (last_gap >= allocator_.first_seen_page(at.pages * kPageTokens)) continue;
    usable = std::ssize(found);
    g.cursor = at;
    g.reply_pages.clear();
  }
  for (const int64_t page : part(found, 0, usable)) {
    page == PrefixCache::kForgotten ? allocator_.skip_page(g.sequence)
                                    : allocator_.attach(g.sequence, page);
  }
  allocator_.drop_unseen(g.sequence);
  counts_.reused_tokens += usable * kPageTokens;
  if (g.sampler.count() == 0) {
    g.reused_tokens = std::min(g.reused_tokens + usable * kPageTokens, computed(g));
  }
}

void Batcher::add_row(Generation& g, Plan& plan) {
  if (g.size() >= restart_length(g)) {
    stop(g);
    g.scaled_for = g.size();
    start(g);
  }
  reuse_prefix(g);
  const int64_t first = computed(g), unread = g.size() - first;
  Decoder::Row row{g.sequence, {}, 1, first, g.scaled_for, g.source_sequence};
  if (unread == 1) {
    const int64_t room = kCheapTokens - std::ssize(running_) - plan.drafted;
    const int64_t most = std::min({room, g.tokens_to_come() - 1, restart_length(g) - 1 - g.size()});
    const Ints draft = g.options.speculate && most > 0 ? draft_from_ngrams(g.tokens, most) : Ints();
    row.tokens = joined({g.tokens.back()}, draft);
    row.wanted = std::ssize(row.tokens);
    plan.drafted += std::ssize(draft);
  } else {
    const int64_t count = std::min(unread, g.options.prefill_chunk - plan.prompt_tokens);
    if (count <= 0) return;
    // If another prompt is computing the same page, this one waits for that.
    const bool is_first = (g.cursor.pages + 1) * kPageTokens > g.size() ||
                          plan.begun.insert(PrefixCache::next_key(g.cursor, g.tokens)).second;
    if (!is_first && may_reuse_next_page(g)) return;
    row.tokens = part(g.tokens, first, first + count);
    row.wanted = count == unread ? 1 : 0;
    plan.prompt_tokens += count;
  }
  plan.new_pages += pages_for(first + std::ssize(row.tokens)) - pages_for(first);
  plan.members.push_back(&g);
  plan.rows.push_back(std::move(row));
}

void Batcher::sample(Generation& g, const Decoder::Row& row, std::span<float> logits) {
  counts_.drafted_tokens += std::max<int64_t>(row.wanted - 1, 0);
  for (int64_t i = 0; i < row.wanted; ++i) {
    const bool is_forced = g.size() < std::ssize(model_.start_tokens);
    Token token =
        g.sampler.pick(logits.subspan(i * model_.vocabulary, model_.vocabulary),
                       is_forced ? std::optional(model_.start_tokens[g.size()]) : std::nullopt);
    const int64_t id = g.tokens.emplace_back(token.id);
    const bool stops = g.options.stop_tokens ? contains(*g.options.stop_tokens, id)
                                             : contains(model_.stop_tokens, id);
    const Finish finish = stops && !is_forced       ? Finish::Stop
                          : g.tokens_to_come() == 0 ? Finish::Length
                                                    : Finish::NotYet;
    g.request->add(std::move(token), finish, g.reused_tokens);
    ++counts_.new_tokens;
    if (finish != Finish::NotYet || i + 1 == row.wanted || id != row.tokens[i + 1]) {
      return allocator_.roll_back(g.sequence, row.wanted - 1 - i);
    }
    ++counts_.accepted_tokens;
  }
}

// A prompt's pages may serve any caller. Of a reply, the next turn needs only what the window still
// sees, so a long one takes no more memory than a short one.
void Batcher::keep_full_pages(Generation& g) {
  const BlockAllocator::Sequence& held = allocator_.at(g.sequence);
  while (!decoder_.has_encoder() && (g.cursor.pages + 1) * kPageTokens <= held.length) {
    if (model_.window != 0 && g.cursor.pages * kPageTokens >= g.size() - g.sampler.count()) {
      g.reply_pages.push_back(PrefixCache::next_key(g.cursor, g.tokens));
    }
    prefixes_.insert(g.cursor, g.tokens, held.pages.at(g.cursor.pages - held.dropped));
  }
  allocator_.drop_unseen(g.sequence);
  // The next turn goes on from the last full page, whose window may start one page sooner.
  const int64_t seen = g.cursor.pages - allocator_.first_seen_page(g.cursor.pages * kPageTokens);
  for (; std::ssize(g.reply_pages) > seen; g.reply_pages.pop_front()) {
    prefixes_.forget(g.reply_pages.front());
  }
}

}  // namespace flambeau
