// The C API of the engine.
#include "runtime/capi/c_api.h"

#include <deque>

#include "flambeau/generate.h"
#include "generate/speech.h"
#include "runtime/inputs.h"

struct FlambeauEngine {
  std::shared_ptr<flambeau::Engine> engine;
};

struct FlambeauRequest {
  std::shared_ptr<flambeau::Engine> engine;
  std::shared_ptr<flambeau::Request> request;
  std::mutex reading = {};
  flambeau::Request::OutputDelta delta = {};
  size_t read = 0;                                          ///< Tokens of `delta` already returned.
  std::deque<std::vector<FlambeauLogprob>> likeliest = {};  ///< Keeps top logprobs alive.
};

namespace flambeau {
namespace {

static_assert(FLAMBEAU_FINISHED_BY_STOP == static_cast<int>(Finish::Stop) &&
              FLAMBEAU_FINISHED_BY_LENGTH == static_cast<int>(Finish::Length) &&
              FLAMBEAU_CANCELLED == static_cast<int>(Finish::Cancelled));

RequestOptions options_from(const FlambeauRequestOptions* callers, RequestOptions options) {
  const FlambeauRequestOptions given =
      whole_options(callers, offsetof(FlambeauRequestOptions, cache_salt));
  if (given.no_checkpoint_settings != 0) options = {};
  const auto set = [](auto& option, auto value) {
    if (value != 0) option = value;
  };
  options.max_new_tokens = given.max_new_tokens;
  set(options.temperature, given.temperature);
  set(options.top_k, given.top_k);
  set(options.top_p, given.top_p);
  set(options.min_p, given.min_p);
  set(options.decoding.repetition_penalty, given.repetition_penalty);
  set(options.presence_penalty, given.presence_penalty);
  set(options.frequency_penalty, given.frequency_penalty);
  set(options.decoding.num_beams, given.num_beams);
  if (given.has_forced_bos_token != 0) {
    options.decoding.forced_bos_token_id = {given.forced_bos_token_id};
  }
  set(options.max_batch, given.max_batch);
  set(options.prefill_chunk, given.prefill_chunk);
  const std::span biased = span_of(given.biased_tokens, given.bias_count, "biased_tokens");
  const std::span biases = span_of(given.biases, given.bias_count, "biases");
  LogitBias bias;
  for (size_t i = 0; i < biased.size(); ++i) bias[biased[i]] += biases[i];
  options.logit_bias = std::make_shared<const LogitBias>(std::move(bias));
  if (given.stop_tokens != nullptr) {
    options.stop_tokens.emplace(given.stop_tokens, given.stop_tokens + given.stop_count);
  }
  if (given.has_seed != 0) options.seed = given.seed;
  if (given.wants_logprobs != 0) options.logprobs = given.likeliest_count;
  options.speculate = given.no_speculation == 0;
  if (given.cache_salt != nullptr) options.cache_salt = given.cache_salt;
  return options;
}

FlambeauToken next_token(FlambeauRequest& r) {
  const std::scoped_lock lock(r.reading);
  if (r.read == r.delta.tokens.size()) {
    r.delta = r.engine->next(*r.request);
    r.read = 0;
  }
  if (r.delta.tokens.empty()) return {.finish = static_cast<FlambeauFinish>(r.delta.finish)};
  const Token& token = r.delta.tokens[r.read++];
  if (token.top_logprobs.empty()) {
    return {FLAMBEAU_NOT_FINISHED, token.id, token.logprob, nullptr, 0};
  }
  const auto& likeliest = r.likeliest.emplace_back(
      mapped(token.top_logprobs, [](const auto& x) { return FlambeauLogprob{x.first, x.second}; }));
  return {FLAMBEAU_NOT_FINISHED, token.id, token.logprob, likeliest.data(), likeliest.size()};
}

}  // namespace
}  // namespace flambeau

using flambeau::attempt;
using flambeau::non_null;

FlambeauStatus flambeau_engine_create(const FlambeauModel* model, int64_t cache_bytes,
                                      FlambeauEngine** engine) {
  return attempt([&] {
    FlambeauEngine*& result = *non_null(engine, "engine");
    result = new FlambeauEngine{
        std::make_shared<flambeau::Engine>(non_null(model, "model")->model, cache_bytes)};
  });
}

void flambeau_engine_free(FlambeauEngine* engine) { delete engine; }

FlambeauStatus flambeau_engine_pages(const FlambeauEngine* engine, int64_t* all, int64_t* free,
                                     int64_t* prefixes) {
  return attempt([&] {
    const flambeau::EngineStatistics now = non_null(engine, "engine")->engine->statistics();
    *non_null(all, "all") = now.pages;
    *non_null(free, "free") = now.free_pages;
    *non_null(prefixes, "prefixes") = now.prefix_pages;
  });
}

FlambeauStatus flambeau_engine_submit(FlambeauEngine* engine, const int64_t* prompt, size_t count,
                                      const FlambeauRequestOptions* options,
                                      FlambeauRequest** request) {
  return attempt([&] {
    FlambeauRequest*& result = *non_null(request, "request");
    const auto& inner = non_null(engine, "engine")->engine;
    const std::span tokens = flambeau::span_of(prompt, count, "prompt");
    result = new FlambeauRequest{
        inner, inner->submit(flambeau::Ints(tokens.begin(), tokens.end()),
                             flambeau::options_from(options, inner->default_options()))};
  });
}

FlambeauStatus flambeau_request_next(FlambeauRequest* request, FlambeauToken* token) {
  return attempt([&] {
    FlambeauToken& result = *non_null(token, "token");
    result = flambeau::next_token(*non_null(request, "request"));
  });
}

void flambeau_request_cancel(FlambeauRequest* request) {
  if (request != nullptr) attempt([&] { request->engine->cancel(*request->request); });
}

void flambeau_request_free(FlambeauRequest* request) {
  flambeau_request_cancel(request);
  delete request;
}

FlambeauStatus flambeau_engine_transcribe(FlambeauEngine* engine, const float* samples,
                                          size_t count, int64_t language, int translates,
                                          DLManagedTensor** tokens) {
  return attempt([&] {
    DLManagedTensor*& result = *non_null(tokens, "tokens");
    const flambeau::Transcript transcript = flambeau::transcribe(
        *non_null(engine, "engine")->engine, flambeau::span_of(samples, count, "samples"),
        {language < 0 ? std::nullopt : std::optional(language),
         translates != 0 ? flambeau::SpeechTask::Translate : flambeau::SpeechTask::Transcribe});
    const flambeau::Ints& ids = transcript.tokens;
    flambeau::OutputTensor output{{}, flambeau::DType::I64, {std::ssize(ids)}};
    output.memory.reserve(output.view().bytes());
    std::ranges::copy(ids, static_cast<int64_t*>(output.memory.data()));
    result = flambeau::to_dlpack(std::move(output));
  });
}
