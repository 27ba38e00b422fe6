#include "generate/batcher.h"

#include <cmath>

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
      images(std::move(prompt.images)),
      prompt_tokens(std::ssize(tokens)),
      sampler(options, tokens),
      rules(options, source.tokens, prompt_tokens),
      scaled_for(prompt_tokens),
      unscored(options.prompt_logprobs ? prompt_tokens - 1 : 0) {}

const Ints& Job::keys() {
  if (!images) return tokens;
  if (keys_with_images.empty()) keys_with_images = images->keys();
  keys_with_images.insert(keys_with_images.end(), tokens.begin() + std::ssize(keys_with_images),
                          tokens.end());
  return keys_with_images;
}

Batcher::Batcher(std::shared_ptr<const Model> model, int64_t cache_bytes)
    : decoder_(std::move(model)), model_(decoder_.settings()), cache_(decoder_, cache_bytes) {}

CacheManager::Demand Batcher::demand_of(const Job& job, int64_t tokens) const {
  const int64_t whole = job.images && model_.images->both_ways ? job.images->longest_run() : 0;
  return {tokens, std::min(job.options.prefill_chunk, tokens) + whole,
          decoder_.length_of(job.source),
          job.options.searches_beams() ? job.options.decoding.num_beams : 0,
          std::max<int64_t>(tokens - job.prompt_tokens, 0)};
}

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
    if (job.request->has_finished()) continue;
    job.is_branched() ? add_beams(job, plan) : add_row(job, plan);
  }
  if (plan.rows.empty()) return;
  cache_.make_room(plan.rows);
  std::span<float> logits;
  try {
    logits = decoder_.step(cache_.cache(), plan.rows);
  } catch (const std::exception&) {
    for (const Member& member : plan.members) {
      member.job->request->end(Finish::Failed, std::current_exception());
    }
    return;
  }
  ++counts_.steps;
  const Ints taken = sample_all(plan, logits);
  for (size_t i = 0; i < plan.members.size(); ++i) {
    on_behalf_of(*plan.members[i].job, [&] { settle(plan.members[i], taken[i]); });
  }
}

void Batcher::settle(const Member& member, int64_t taken) {
  Job& job = *member.job;
  counts_.new_tokens += taken;
  if (!job.search) {
    counts_.drafted_tokens += std::ssize(member.draft);
    counts_.accepted_tokens += std::max<int64_t>(taken - 1, 0);
    if (taken == 0 && member.wanted > 0) return;  // Its logits could not be used.
    cache_.roll_back(job.lease, member.wanted - taken);
  }
  if (job.lease.forks.empty()) cache_.keep_full_pages(job.lease, job.keys(), job.prompt_tokens);
  if (job.search && member.wanted > 0 && !job.request->has_finished()) {
    cache_.branch(job.lease,
                  mapped(job.search->running(), [](const Beam& beam) { return beam.parent; }));
  }
}

Ints Batcher::sample_all(const Plan& plan, std::span<float> logits) const {
  std::vector<std::span<float>> own;
  Ints in_parallel, in_turn, taken(plan.members.size());
  for (const int64_t i : sequence(0, std::ssize(plan.members))) {
    const int64_t rows = plan.members[i].scored + plan.members[i].wanted;
    own.push_back(logits.first(rows * model_.vocabulary));
    logits = logits.subspan(own.back().size());
    if (own.back().empty()) continue;
    // A constraint is the caller's code, which need not be safe on several threads.
    (plan.members[i].job->options.constraint ? in_turn : in_parallel).push_back(i);
  }
  const auto sample_row = [&](int64_t i) {
    Job& job = *plan.members[i].job;
    const int64_t before = std::ssize(job.tokens);
    on_behalf_of(job, [&] {
      try {
        const std::span<float> rest = score_prompt(plan.members[i], own[i]);
        if (rest.empty() || job.request->has_finished()) return;
        job.search ? search(job, rest) : sample(plan.members[i], rest);
      } catch (const NotFiniteError& error) {
        if (cache_groups_of(model_)[0].dtype != DType::F16) throw;
        throw Error(cat(error.what(), "; its keys or values may be too large for a float16 KV ",
                        "cache, so compile it with cache_dtype=\"float32\""));
      }
    });
    taken[i] = std::ssize(job.tokens) - before;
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
    if (goes) cache_.close(job->lease, job->keys());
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
    return demand_of(job,
                     job.size() + std::clamp<int64_t>(job.tokens_to_come(), 1, kCheapTokens) - 1);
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
    cache_.close(std::exchange(job->lease, {}), job->keys());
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
  // A search that was preempted starts again, and makes the same choices.
  if (job.options.searches_beams()) {
    job.search = std::make_unique<BeamSearch>(job.options, job.tokens);
  }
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
    cache_.close(job.lease, job.keys());
    job.scaled_for = job.size();
    start(job);
  }
  const int64_t reused = job.unscored > 0 ? 0 : cache_.reuse_prefix(job.lease, job.keys());
  const int64_t first = cache_.length(job.lease), unread = job.size() - first;
  counts_.reused_tokens += reused;
  if (job.size() == job.prompt_tokens) {
    job.reused_tokens = std::min(job.reused_tokens + reused, first);
  }
  Decoder::Row row{job.lease.sequence, {}, 1, job.scaled_for, job.lease.source_sequence,
                   job.images.get()};
  Ints draft;
  if (unread == 1) {
    const int64_t room = kCheapTokens - std::ssize(running_) - plan.drafted;
    const int64_t most =
        std::min({room, job.tokens_to_come() - 1, restart_length(job) - 1 - job.size()});
    // A recurrent state could not be rolled back after a wrong guess.
    if (job.options.speculate && most > 0 && !job.search && !cache_.has_states()) {
      draft = draft_from_ngrams(job.tokens, most);
    }
    row.tokens = joined({job.tokens.back()}, draft);
    row.wanted = std::ssize(row.tokens);
    plan.drafted += std::ssize(draft);
  } else {
    int64_t count = std::min(unread, job.options.prefill_chunk - plan.prompt_tokens);
    if (count <= 0) return;
    // Tokens that see one another go in one step.
    if (job.images && model_.images->both_ways) {
      count += std::max<int64_t>(job.images->layout_at(first + count - 1).run - 1, 0);
    }
    // If another prompt computes the same page in this step, wait and reuse that page.
    const std::optional<PrefixCache::Key> page = cache_.reusable_page(job.lease, job.keys());
    if (page && !plan.begun.insert(*page).second && job.unscored == 0) return;
    row.tokens = part(job.tokens, first, first + count);
    row.wanted = count == unread ? 1 : 0;
    plan.prompt_tokens += count;
  }
  cache_.plan_snapshots(job.lease, std::ssize(row.tokens), job.prompt_tokens);
  // The logits after one token score the next.
  const int64_t after =
      std::max<int64_t>(job.prompt_tokens - 1 - first - std::ssize(row.tokens), 0);
  const int64_t scored = std::max<int64_t>(job.unscored - after, 0);
  plan.members.push_back({&job, row.wanted, std::move(draft), scored});
  row.wanted += scored;
  plan.rows.push_back(std::move(row));
}

void Batcher::add_beams(Job& job, Plan& plan) {
  const std::vector<Beam>& beams = job.search->running();
  for (size_t i = 0; i < beams.size(); ++i) {
    plan.rows.push_back({job.lease.forks[i],
                         {beams[i].tokens.back()},
                         1,
                         job.scaled_for,
                         job.lease.source_sequence,
                         job.images.get()});
  }
  plan.members.push_back({&job, std::ssize(beams)});
}

std::span<float> Batcher::score_prompt(const Member& member, std::span<float> logits) const {
  Job& job = *member.job;
  for (int64_t i = 0; i < member.scored; ++i) {
    const std::span<float> row = logits.subspan(i * model_.vocabulary, model_.vocabulary);
    if (!std::isfinite(highest_of(row))) throw NotFiniteError();
    const int64_t id = job.tokens[job.prompt_tokens - job.unscored--];
    job.request->add_prompt_token(token_with(id, row, job.options.logprobs));
  }
  if (job.unscored == 0 && job.options.max_new_tokens == 0) job.request->end(Finish::Length);
  return logits.subspan(member.scored * model_.vocabulary);
}

void Batcher::sample(const Member& member, std::span<float> logits) const {
  Job& job = *member.job;
  for (int64_t i = 0; i < member.wanted; ++i) {
    Token token = job.sampler.pick(logits.subspan(i * model_.vocabulary, model_.vocabulary),
                                   job.rules.after(job.tokens));
    const int64_t id = job.tokens.emplace_back(token.id);
    const Finish finish = job.rules.finish_of(job.tokens);
    job.request->add(std::move(token), finish, job.reused_tokens);
    if (finish != Finish::NotYet || i + 1 == member.wanted || id != member.draft[i]) return;
  }
}

void Batcher::search(Job& job, std::span<const float> logits) {
  job.search->advance(logits, job.rules);
  if (!job.search->running().empty()) return;
  if (job.options.choice >= job.search->finished().size()) {
    throw InputError("the options leave too few tokens to pick");
  }
  const Beam& best = job.search->finished()[job.options.choice];
  job.tokens = best.tokens;
  for (const Token& token : best.reply) {
    job.request->add(token, &token == &best.reply.back() ? best.finish : Finish::NotYet,
                     job.reused_tokens);
  }
}

}  // namespace flambeau
