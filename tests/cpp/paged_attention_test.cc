// Attention over the paged cache, against the reference schedule.
#include <cmath>

#include "runtime/kv_cache/paged_cache.h"
#include "support.h"

namespace flambeau {
namespace {

/// Fills the pool with made-up keys and values, and attends for two sequences.
std::string paged_program(int64_t window) {
  return fill_in(R"(
    symbol n: index in 1..inf symbol m: index in 1..inf symbol r: index in 0..inf
    symbol p: index in 1..inf
    input "cache" %cache: i64[] object "flambeau.PagedCache"
    input "sequences" %sequences: i64[2] input "counts" %counts: i64[2]
    input "q" %q: f32[n, 4, 20]
    main {
      %step, %positions, %table, %tokens, %runs = call(%cache, %sequences, %counts) {
        function = "flambeau.cache.begin", returns_borrowed = true, sizes = [m, r], numbers = [n],
        results = [i64[], i64[n], i64[2, m], i64[n, 2], i64[r, 2]],
        objects = ["flambeau.PagedCache", "", "", "flambeau.CacheStep", "", "", "", ""]}
      %empty = call(%step) {
        function = "flambeau.cache.open", returns_borrowed = true, writable = true, sizes = [p],
        numbers = [0, {}, n, 2, 20], results = [f32[p, 2, 2, 320]],
        objects = ["flambeau.CacheStep", ""]}
      %places = map() {shape = [1280 * p], body = i64(i0)}
      %values = map() {shape = [1280 * p], body = f32(i0 * i0 % 1009) / 500.0 - 1.0}
      %pool = scatter(%empty, %places, %values) {parallel_axes = [0]}
      %y = paged_attention(%q, %pool, %table, %tokens, %runs) {window = {}, softcap = 3.0}
      return (%y)
    })",
                 Ints{window, window});
}

constexpr int64_t kTokenElements = int64_t{4} * 20;

/// One step adds `count` tokens to a sequence of `length`, and three to an empty one. The query
/// at a position is always the same.
std::vector<float> attend(const std::shared_ptr<const Model>& model, int64_t length,
                          int64_t count) {
  const ObjectRef cache = PagedCache::make(1, {{}, 2, 20, 0, DType::F32, 200});
  Ints sequences, counts{count, 3};
  for (const int64_t tokens : {length, int64_t{0}}) {
    const PagedCache::Lock lock(cache);
    sequences.push_back(lock.add());
    lock.allocators()[0].make_room(sequences.back(), tokens);
    lock.allocators()[0].lengthen(sequences.back(), tokens);
  }
  std::vector<float> q =
      mapped(sequence(length * kTokenElements, (length + count + 3) * kTokenElements),
             [](int64_t i) { return static_cast<float>(std::sin(i * i)); });
  const std::vector<TensorView> inputs{{.shape = {}, .object = cache},
                                       view_of(sequences, {2}),
                                       view_of(counts, {2}),
                                       view_of(q, {count + 3, 4, 20})};
  return floats_of(Session(model).run(inputs)[0]);
}

TEST(Schedules, PagedAttentionAgreesWithTheReference) {
  for (const int64_t window : {18, 0}) {
    const std::string text = paged_program(window);
    EXPECT_EQ(print(parse_module(print(parse_module(text)))), print(parse_module(text)));
    const auto reference = compile_text(text, {.reference = true});
    for (const Target& target : tile_targets()) {
      const auto model = compile_text(text, {.targets = {target}});
      // The last two cross into a second part of the keys, and into a second round of the parts.
      for (const auto& [length, count] :
           {std::pair(0, 37), std::pair(235, 9), std::pair(2158, 4)}) {
        EXPECT_THAT(attend(model, length, count),
                    testing::Pointwise(testing::FloatNear(1e-5), attend(reference, length, count)))
            << length;
      }
    }
  }
}

TEST(Schedules, ATokenHasTheSameBitsInAnyStep) {
  const auto model = compile_text(paged_program(0));
  for (const int64_t length : {230, 470, 1915}) {
    EXPECT_EQ(part(attend(model, length, 1), 0, kTokenElements),
              part(attend(model, length, 300), 0, kTokenElements));
  }
}

}  // namespace
}  // namespace flambeau
