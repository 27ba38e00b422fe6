#include "generate/engine.h"

#include <utility>

namespace flambeau {

Engine::Engine(std::shared_ptr<const Model> model, int64_t cache_bytes)
    : model_(std::move(model)), batcher_(model_, cache_bytes), statistics_(batcher_.statistics()) {}

RequestOptions Engine::default_options() const {
  const stored::GenerationT& model = decoder().settings();
  RequestOptions options;
  if (model.decoding) options.decoding = *model.decoding;
  if (model.start_tokens.size() > 1) options.decoding.forced_bos_token_id = {model.start_tokens[1]};
  return options;
}

std::shared_ptr<Request> Engine::submit(Ints prompt, const RequestOptions& options,
                                        std::vector<Image> images) {
  const stored::GenerationT& model = decoder().settings();
  if (model.speech) throw InputError("this model takes speech: transcribe with it");
  if (prompt.empty()) throw InputError("a prompt needs at least one token");
  if (!images.empty()) {
    if (!model.images) throw InputError("this model takes no images");
    const auto placed =
        std::make_shared<const PromptImages>(*model.images, prompt, std::move(images));
    return submit(Prompt{std::move(prompt), {}, placed}, options);
  }
  if (!decoder().has_encoder()) return submit(Prompt{std::move(prompt)}, options);
  return submit(Prompt{{model.start_tokens[0]}, {std::move(prompt)}}, options);
}

std::shared_ptr<Request> Engine::submit(Prompt prompt, const RequestOptions& options) {
  Jobs arrival;
  Job& job = arrival.emplace_back(std::move(prompt), options);
  job.options.prefill_chunk = std::min(options.prefill_chunk, batcher_.cache().longest_chunk());
  if (options.prompt_logprobs) {  // Each of its tokens then has a row of logits.
    constexpr int64_t kMostScoredTokens = 128;
    job.options.prefill_chunk = std::min(job.options.prefill_chunk, kMostScoredTokens);
  }
  const std::vector<int>& stop_tokens = decoder().settings().stop_tokens;
  job.options.stop_tokens =
      options.stop_tokens.value_or(Ints(stop_tokens.begin(), stop_tokens.end()));
  check(job);
  const std::shared_ptr<Request> request = job.request;
  if (options.max_new_tokens == 0 && job.unscored == 0) {
    request->end(Finish::Length);
  } else {
    const std::scoped_lock lock(mutex_);
    arrivals_.splice(arrivals_.end(), arrival);
  }
  return request;
}

void Engine::check(const Job& job) const {
  const stored::GenerationT& model = decoder().settings();
  const RequestOptions& options = job.options;
  options.check(model.vocabulary);
  check_rules(options.decoding, model.vocabulary);
  if (options.max_new_tokens < 0 || options.max_batch < 1 || options.prefill_chunk < 1) {
    throw InputError("max_new_tokens cannot be negative, nor max_batch or prefill_chunk zero");
  }
  for (const int64_t token : joined(job.tokens, job.source.tokens)) {
    if (token >= 0 && token < model.vocabulary) continue;
    throw InputError(cat("expected token ids from 0 to ", model.vocabulary - 1, ", got ", token));
  }
  if (options.prompt_logprobs && (!options.logprobs || decoder().has_encoder())) {
    throw InputError("prompt_logprobs needs logprobs, and a model that has no encoder");
  }
  const int64_t source = decoder().length_of(job.source);
  if (model.source_positions != 0 && source > model.source_positions) {
    throw InputError(cat("the encoder has ", model.source_positions, " positions, too few for ",
                         source, " tokens"));
  }
  // The last token of a reply is never fed back to the model.
  const int64_t most =
      job.size() + std::clamp<int64_t>(options.max_new_tokens, 1, INT64_MAX / 4) - 1;
  if (model.positions != 0 && most > model.positions) {
    throw InputError(cat("the model has ", model.positions, " positions, too few for ", job.size(),
                         " + ", options.max_new_tokens, " tokens"));
  }
  if (options.searches_beams()) {
    if (std::cmp_greater_equal(options.choice, options.decoding.num_beams)) {
      throw InputError(cat(options.decoding.num_beams, " beams give at most that many replies"));
    }
    if (model.rotary == stored::Rotary::LongFromStart && job.size() <= model.rotary_length &&
        most > model.rotary_length) {
      throw InputError(cat("beams cannot cross the length of ", model.rotary_length,
                           ", at which this model's RoPE changes; ask for fewer tokens"));
    }
  }
  const std::string shortfall = batcher_.cache().shortfall(batcher_.demand_of(job, most));
  if (!shortfall.empty()) {
    throw InputError(cat("a request of ", job.size() + source, " + ", options.max_new_tokens,
                         " tokens can never fit: ", shortfall,
                         "; ask for fewer tokens, or set a larger cache size"));
  }
}

int64_t Engine::room_after(int64_t prompt_tokens) const {
  const int64_t source = decoder().has_encoder() ? prompt_tokens : 0;
  int64_t length = batcher_.cache().longest_sequence(source) + 1;
  if (const int64_t context = decoder().settings().context) length = std::min(length, context);
  return std::max<int64_t>(length - (decoder().has_encoder() ? 1 : prompt_tokens), 0);
}

bool Engine::step() {
  std::unique_lock lock(mutex_);
  if (is_in_turn_) {
    turn_ended_.wait(lock);
  } else {
    take_turn(lock, /*steps=*/true);
  }
  return statistics_.running + statistics_.waiting > 0 || !arrivals_.empty();
}

Request::OutputDelta Engine::next(Request& request) {
  while (!request.has_output()) step();
  return request.take();
}

void Engine::cancel(Request& request) {
  request.end(Finish::Cancelled);
  std::unique_lock lock(mutex_);
  has_cancelled_ = true;
  if (!is_in_turn_) take_turn(lock, /*steps=*/false);
}

EngineStatistics Engine::statistics() const {
  const std::scoped_lock lock(mutex_);
  EngineStatistics now = statistics_;
  now.waiting += std::ssize(arrivals_);
  return now;
}

// A constraint may call Python, so none is run or destroyed while the lock is held.
void Engine::take_turn(std::unique_lock<std::mutex>& lock, bool steps) {
  is_in_turn_ = true;
  std::exception_ptr failure;
  do {
    has_cancelled_ = false;
    statistics_.waiting += std::ssize(arrivals_);
    Jobs arrivals = std::exchange(arrivals_, {});
    lock.unlock();
    try {
      batcher_.add(std::move(arrivals));
      if (std::exchange(steps, false)) batcher_.step();
      batcher_.drop_finished();
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    lock.lock();
    statistics_ = batcher_.statistics();
  } while (has_cancelled_);
  is_in_turn_ = false;
  turn_ended_.notify_all();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace flambeau
