#include "generate/batcher.h"

#include "generate/speculation.h"

namespace flambeau {
namespace {

/// What goes wrong for one request must not end the others.
void on_behalf_of(const Job& job, const std::function<void()>& action) {
  try {
    action();
  } catch (const std::exception&) {
    job.request->end(Finish::Failed, std::current_exception());
  }
}

}  // namespace

Job::Job(Prompt prompt, RequestOptions given)
    : options(std::move(given)),
      tokens(std::move(prompt.tokens)),
      source(std::move(prompt.source)),
      sampler(options, tokens),
      scaled_for(size()) {}

Batcher::Batcher(std::shared_ptr<const Model> model, int64_t cache_bytes)
    : decoder_(std::move(model)), model_(decoder_.settings()), cache_(decoder_, cache_bytes) {}

void Batcher::add(Jobs arrivals) {
  for (const Job& job : arrivals) {
    counts_.prompt_tokens += job.size() + std::ssize(job.source.tokens);
  }
  waiting_.splice(waiting_.end(), arrivals);
}

void Batcher::step() {
  drop_finished();
  fit_in_cache();
  Plan plan;
  for (Job& job : running_) {
    if (!job.request->has_finished()) add_row(job, plan);
  }
  if (plan.rows.empty()) return;
  cache_.make_room(plan.new_pages);
  std::span<float> logits;
  try {
    logits = decoder_.step(cache_.cache(), plan.rows);
  } catch (const std::exception&) {
    for (const Job* job : plan.members) {
      job->request->end(Finish::Failed, std::current_exception());
    }
    return;
  }
  ++counts_.steps;
  const Ints taken = sample_all(plan, logits);
  for (size_t i = 0; i < plan.rows.size(); ++i) {
    Job& job = *plan.members[i];
    const int64_t wanted = plan.rows[i].wanted;
    counts_.drafted_tokens += std::max<int64_t>(wanted - 1, 0);
    counts_.new_tokens += taken[i];
    counts_.accepted_tokens += std::max<int64_t>(taken[i] - 1, 0);
    on_behalf_of(job, [&] {
      if (taken[i] > 0) cache_.roll_back(job.lease, wanted - taken[i]);
      if (taken[i] == 0 && wanted > 0) return;  // Its logits could not be used.
      cache_.keep_full_pages(job.lease, job.tokens, job.size() - job.sampler.count());
    });
  }
}

Ints Batcher::sample_all(const Plan& plan, std::span<float> logits) const {
  std::vector<std::span<float>> own;
  Ints in_parallel, in_turn, taken(plan.rows.size());
  for (const int64_t i : sequence(0, std::ssize(plan.rows))) {
    own.push_back(logits.first(plan.rows[i].wanted * model_.vocabulary));
    logits = logits.subspan(own.back().size());
    // A constraint is the caller's code, which need not be safe on several threads.
    (plan.members[i]->options.constraint ? in_turn : in_parallel).push_back(i);
  }
  const auto sample_row = [&](int64_t i) {
    Job& job = *plan.members[i];
    const int64_t before = job.size();
    on_behalf_of(job, [&] {
      try {
        sample(job, plan.rows[i], own[i]);
      } catch (const NotFiniteError& error) {
        if (cache_groups_of(model_)[0].dtype != DType::F16) throw;
        throw Error(cat(error.what(), "; its keys or values may be too large for a float16 KV ",
                        "cache, so compile it with cache_dtype=\"float32\""));
      }
    });
    taken[i] = job.size() - before;
  };
  for_each_in_parallel(std::ssize(in_parallel), decoder_.model().threads(),
                       [&](int /*worker*/, int64_t task) { sample_row(in_parallel[task]); });
  std::ranges::for_each(in_turn, sample_row);
  return taken;
}

void Batcher::drop_finished() {
  waiting_.remove_if([](const Job& job) { return job.request->has_finished(); });
  for (auto job = running_.begin(); job != running_.end();) {
    const bool goes = job->request->has_finished();
    if (goes) cache_.close(job->lease, job->tokens);
    job = goes ? running_.erase(job) : std::next(job);
  }
}

EngineStatistics Batcher::statistics() {
  static_cast<CacheStatistics&>(counts_) = cache_.statistics();
  counts_.running = std::ssize(running_);
  counts_.waiting = std::ssize(waiting_);
  return counts_;
}

// The oldest request always makes progress, since each request fits in the cache alone.
void Batcher::fit_in_cache() {
  const auto demand_now = [&](const Job& job) {
    return demand_of(job, job.size() + std::min(job.tokens_to_come(), kCheapTokens) - 1);
  };
  const auto fits_with = [&](const std::vector<CacheManager::Demand>& further) {
    return cache_.holds_all(joined(mapped(running_, demand_now), further));
  };
  const auto running_beside = [&](const Job& job) -> int64_t {
    if (job.options.caller == 0) return 0;
    return std::ranges::count_if(running_, [&](const Job& other) {
      return &other != &job && other.options.caller == job.options.caller;
    });
  };
  // The newest request of the caller that runs the most.
  const auto greediest = [&] {
    return std::prev(
        std::ranges::max_element(running_.rbegin(), running_.rend(), {}, running_beside).base());
  };
  const auto preempt = [&](Jobs::iterator job) {
    cache_.close(job->lease, job->tokens);
    waiting_.splice(waiting_.begin(), running_, job);
    ++counts_.preemptions;
  };
  while (!fits_with({})) preempt(greediest());
  while (!waiting_.empty()) {
    const auto next = std::ranges::min_element(waiting_, {}, running_beside);
    if (std::ssize(running_) < next->options.max_batch && fits_with({demand_now(*next)})) {
      running_.splice(running_.end(), waiting_, next);
      on_behalf_of(*next, [&] { start(*next); });
    } else if (!running_.empty() && running_beside(*greediest()) > running_beside(*next)) {
      preempt(greediest());
    } else {
      return;
    }
  }
}

void Batcher::start(Job& job) {
  // Cached keys can be shared only between requests whose RoPE is scaled alike.
  int64_t scaling = 0;
  if (model_.rotary != stored::Rotary::Fixed && job.scaled_for > model_.rotary_length) {
    scaling = model_.rotary == stored::Rotary::Dynamic ? job.scaled_for : 1;
  }
  job.lease = cache_.open(PrefixCache::root(scaling, job.options.cache_salt),
                          decoder_.length_of(job.source));
  if (decoder_.has_encoder()) {
    decoder_.encode(cache_.cache(), job.lease.source_sequence, job.source);
  }
}

int64_t Batcher::restart_length(const Job& job) const {
  const bool is_to_come =
      model_.rotary == stored::Rotary::LongFromStart && job.scaled_for <= model_.rotary_length;
  return is_to_come ? model_.rotary_length + 1 : INT64_MAX;
}

void Batcher::add_row(Job& job, Plan& plan) {
  if (job.size() >= restart_length(job)) {
    cache_.close(job.lease, job.tokens);
    job.scaled_for = job.size();
    start(job);
  }
  const int64_t reused = cache_.reuse_prefix(job.lease, job.tokens);
  const int64_t first = cache_.length(job.lease), unread = job.size() - first;
  counts_.reused_tokens += reused;
  if (job.sampler.count() == 0) job.reused_tokens = std::min(job.reused_tokens + reused, first);
  Decoder::Row row{job.lease.sequence, {}, 1, job.scaled_for, job.lease.source_sequence};
  if (unread == 1) {
    const int64_t room = kCheapTokens - std::ssize(running_) - plan.drafted;
    const int64_t most =
        std::min({room, job.tokens_to_come() - 1, restart_length(job) - 1 - job.size()});
    const Ints draft =
        job.options.speculate && most > 0 ? draft_from_ngrams(job.tokens, most) : Ints();
    row.tokens = joined({job.tokens.back()}, draft);
    row.wanted = std::ssize(row.tokens);
    plan.drafted += std::ssize(draft);
  } else {
    const int64_t count = std::min(unread, job.options.prefill_chunk - plan.prompt_tokens);
    if (count <= 0) return;
    // If another prompt computes the same page in this step, wait and reuse that page.
    const std::optional<PrefixCache::Key> page = cache_.reusable_page(job.lease, job.tokens);
    if (page && !plan.begun.insert(*page).second) return;
    row.tokens = part(job.tokens, first, first + count);
    row.wanted = count == unread ? 1 : 0;
    plan.prompt_tokens += count;
  }
  plan.new_pages += pages_for(first + std::ssize(row.tokens)) - pages_for(first);
  plan.members.push_back(&job);
  plan.rows.push_back(std::move(row));
}

void Batcher::sample(Job& job, const Decoder::Row& row, std::span<float> logits) const {
  for (int64_t i = 0; i < row.wanted; ++i) {
    const bool is_forced = job.size() < std::ssize(model_.start_tokens);
    Token token =
        job.sampler.pick(logits.subspan(i * model_.vocabulary, model_.vocabulary),
                         is_forced ? std::optional(model_.start_tokens[job.size()]) : std::nullopt);
    const int64_t id = job.tokens.emplace_back(token.id);
    const bool stops = job.options.stop_tokens ? contains(*job.options.stop_tokens, id)
                                               : contains(model_.stop_tokens, id);
    const Finish finish = stops && !is_forced         ? Finish::Stop
                          : job.tokens_to_come() == 0 ? Finish::Length
                                                      : Finish::NotYet;
    job.request->add(std::move(token), finish, job.reused_tokens);
    if (finish != Finish::NotYet || i + 1 == row.wanted || id != row.tokens[i + 1]) return;
  }
}

}  // namespace flambeau
