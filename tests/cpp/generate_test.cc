// The parts of the engine that need no model.
#include <cmath>
#include <set>

#include "generate/prefix_cache.h"
#include "generate/sampler.h"
#include "generate/speculation.h"
#include "support.h"

namespace flambeau {
namespace {

std::vector<double> shares_of(Sampling options) {
  constexpr int kDraws = 8000;
  options.seed = 0;
  Sampler sampler(options, {});
  std::vector<double> shares(5);
  for (int i = 0; i < kDraws; ++i) {
    std::vector logits = mapped(std::array{0.1F, 0.5F, 0.15F, 0.0F, 0.25F}, logf);
    shares[sampler.pick(logits).id] += 1.0 / kDraws;
  }
  return shares;
}

TEST(Sampler, FollowsEachOption) {
  const auto near = [](const std::vector<double>& shares) {
    return testing::Pointwise(testing::DoubleNear(0.015), shares);
  };
  EXPECT_THAT(shares_of({.temperature = 1}), near({0.1, 0.5, 0.15, 0, 0.25}));
  EXPECT_THAT(shares_of({.temperature = 0.5, .top_k = 2}), near({0, 0.8, 0, 0, 0.2}));
  EXPECT_THAT(shares_of({.temperature = 1, .top_k = 99, .top_p = 0.8}),
              near({0, 5 / 9.0, 1 / 6.0, 0, 5 / 18.0}));
  EXPECT_THAT(shares_of({.temperature = 1, .min_p = 0.4}), near({0, 2 / 3.0, 0, 0, 1 / 3.0}));
  EXPECT_THAT(shares_of({.temperature = 1e-300}), near({0, 1, 0, 0, 0}));
  EXPECT_THAT(shares_of({.temperature = 9, .top_p = 1e-30}), near({0, 1, 0, 0, 0}));
  EXPECT_THAT(shares_of({.temperature = INFINITY}), near({0.25, 0.25, 0.25, 0, 0.25}));
}

TEST(Sampler, TakesTheFirstOfEqualsAndRefusesWhatIsNotFinite) {
  for (const size_t size : {1, 4, 7}) {
    std::vector<float> logits(size, -3);
    EXPECT_EQ(Sampler({}, {}).pick(logits).id, 0);
    for (size_t place = 0; place < size; ++place) {
      for (const float stray : {NAN, INFINITY}) {
        std::vector spoilt = with(logits, place, stray);
        EXPECT_THAT(message_of([&] { Sampler({}, {}).pick(spoilt); }),
                    testing::HasSubstr("finite"));
      }
    }
  }
}

TEST(Sampler, TopPKeepsTheFirstOfManyEquals) {
  Sampler sampler({.temperature = 1, .top_p = 0.0095, .seed = 0}, {});
  std::set<int64_t> seen;
  for (int i = 0; i < 500; ++i) {
    std::vector<float> logits(1001, 7);
    seen.insert(sampler.pick(logits).id);
  }
  EXPECT_THAT(seen, testing::ElementsAreArray(sequence(0, 10)));
}

TEST(Distribution, IsTheSoftmaxOfAnyNumberOfLogits) {
  for (const int64_t size : {1, 3, 8, 257, 5003}) {
    std::vector logits = mapped(sequence(0, size), [](int64_t i) {
      return i % 5 == 4 ? -INFINITY : static_cast<float>(15 * std::sin(i * i));
    });
    const float highest = std::ranges::max(logits);
    const std::vector weights = mapped(logits, [&](double x) { return std::exp(x - highest); });
    const double total = std::reduce(weights.begin(), weights.end());
    EXPECT_EQ(highest_of(logits), highest);
    EXPECT_NEAR(log_sum_exp(logits), highest + std::log(total), 2e-6);
    const Distribution tokens(logits, highest, -INFINITY, 1);
    double before = 0;
    for (const int64_t i : sequence(0, size)) {
      EXPECT_NEAR(logits[i], weights[i], 5e-6 * weights[i]);
      if (weights[i] > 1e-4 * total) {
        EXPECT_EQ(tokens.token_at((before + weights[i] / 2) / total), i);
      }
      before += weights[i];
    }
    EXPECT_GT(weights[tokens.token_at(std::nextafter(1.0, 0.0))], 0);
  }
}

TEST(DraftFromNgrams, GoesOnAsTheLongestAndThenTheLatestMatchDid) {
  EXPECT_EQ(draft_from_ngrams({1}, 7), Ints{});
  EXPECT_EQ(draft_from_ngrams({1, 2, 9, 1, 2}, 7), Ints{});
  EXPECT_EQ(draft_from_ngrams({1, 2, 3, 8, 1, 2, 3, 9, 1, 2, 3}, 7), Ints{9});
  EXPECT_EQ(draft_from_ngrams({0, 1, 2, 3, 8, 7, 1, 2, 3, 9, 0, 1, 2, 3}, 7), (Ints{8, 7}));
  EXPECT_EQ(draft_from_ngrams({4, 5, 4, 5, 4, 5, 4, 5, 4, 5}, 3), (Ints{4, 5, 4}));
}

TEST(PrefixCache, EvictsNoPageThatASequenceHolds) {
  BlockAllocator pages(3, 0);
  PrefixCache prefixes(pages);
  const Ints tokens = sequence(0, 3 * kPageTokens);
  const int64_t id = pages.add();
  pages.make_room(id, std::ssize(tokens));
  pages.lengthen(id, std::ssize(tokens));
  PrefixCache::Cursor cursor = PrefixCache::root(0);
  for (const int64_t page : pages.at(id).pages) prefixes.insert(cursor, tokens, page);
  pages.roll_back(id, kPageTokens);
  prefixes.evict_until_free(3);
  EXPECT_EQ(pages.free_pages(), 1);

  const auto found = [&](int64_t family, const Ints& asked, std::string_view salt = {}) {
    PrefixCache::Cursor at = PrefixCache::root(family, salt);
    while (prefixes.follow(at, asked)) continue;
    return at.pages;
  };
  EXPECT_EQ(found(0, tokens), 2);
  EXPECT_EQ(found(0, with(tokens, 2 * kPageTokens - 1, 0)), 1);
  EXPECT_EQ(found(1, tokens), 0);
  EXPECT_EQ(found(0, tokens, "another caller"), 0);
}

}  // namespace
}  // namespace flambeau
