// Eight threads on one engine with a small cache, through the C API. Some cancel, and the rest must
// get the tokens that a lone caller gets. The model is tests/artifacts' language.flam.
#include <flambeau/generate.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <flambeau/flambeau.hpp>
#include <numeric>
#include <random>
#include <thread>

namespace {

constexpr int kThreads = 8, kCalls = 30, kPrompts = 6;
constexpr int64_t kCacheBytes = 40'000, kNewTokens = 40;

using Tokens = std::vector<int64_t>;
using flambeau::check;

/// Prompts differ only in their length. It cancels after `wanted` tokens.
Tokens reply(FlambeauEngine* engine, int prompt, size_t wanted) {
  Tokens tokens(1 + 13 * prompt);
  std::iota(tokens.begin(), tokens.end(), 3);
  const FlambeauRequestOptions options{.size = sizeof options,
                                       .max_new_tokens = kNewTokens,
                                       .temperature = 0.1 * prompt,
                                       .has_seed = 1,
                                       .wants_logprobs = 1,
                                       .likeliest_count = 2};
  FlambeauRequest* request = nullptr;
  check(flambeau_engine_submit(engine, tokens.data(), tokens.size(), &options, &request));
  const std::unique_ptr<FlambeauRequest, void (*)(FlambeauRequest*)> owner(request,
                                                                           flambeau_request_free);
  tokens.clear();
  for (FlambeauToken token{}; tokens.size() < wanted;
       tokens.push_back(token.id + 1000 * token.likeliest[1].id)) {
    check(flambeau_request_next(request, &token));
    if (token.finish != FLAMBEAU_NOT_FINISHED) break;
  }
  return tokens;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) return 2;
  FlambeauModel* model = nullptr;
  FlambeauEngine* engine = nullptr;
  check(flambeau_model_load(argv[1], 2, &model));
  check(flambeau_engine_create(model, kCacheBytes, &engine));
  flambeau_model_free(model);
  std::vector<Tokens> expected(kPrompts);
  for (int i = 0; i < kPrompts; ++i) expected[i] = reply(engine, i, SIZE_MAX);

  std::atomic<int> right = 0;
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (int seed = 0; seed < kThreads; ++seed) {
    threads.emplace_back([&, seed] {
      std::mt19937 random(seed);
      for (int i = 0; i < kCalls; ++i) {
        const int prompt = static_cast<int>(random() % kPrompts);
        Tokens start = expected[prompt];
        start.resize(std::min<size_t>(random() % (2 * kNewTokens), kNewTokens));
        if (reply(engine, prompt, start.size()) == start) ++right;
      }
    });
  }
  threads.clear();
  int64_t all = 0, free = 0, prefixes = 0;
  check(flambeau_engine_pages(engine, &all, &free, &prefixes));
  flambeau_engine_free(engine);
  std::printf("%d of %d replies were those of a lone caller, and %ld pages were lost\n",
              right.load(), kThreads * kCalls, all - free - prefixes);
  return right == kThreads * kCalls && free + prefixes == all ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
