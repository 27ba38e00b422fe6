// A stable MSD radix sort, which skips each bucket that holds none of the wanted ranks. So a median
// costs a few passes, and a full sort finishes its buckets in the cache. Digits are taken from each
// key's distance to the smallest key, so that no pass is spent on bits that all the keys share.
#include "runtime/sort.h"

#include <bit>
#include <span>

#include "runtime/devices/executor.h"

namespace flambeau {
namespace {

constexpr int kMostDigitBits = 11;
constexpr int64_t kBuckets = 1 << kMostDigitBits;
/// Insertion sort is faster for up to this many items.
constexpr int64_t kFewItems = 16;
/// For up to this many ranks, one pass that keeps the smallest keys so far is faster.
constexpr int64_t kMostKept = 64;
/// A longer row is first bucketed straight from its keys, by several threads.
constexpr int64_t kLongRow = 8192;

struct Item {
  int64_t key, position;
};

/// The ranks [begin, end).
struct Window {
  int64_t begin, end;

  bool meets(int64_t first, int64_t last) const { return first < end && begin < last; }
  Window from(int64_t origin) const { return {begin - origin, end - origin}; }
};

/// Extracts a radix digit: the highest bits in which the keys from `least` to `most` differ.
class Digit {
 public:
  Digit(int64_t least, int64_t most, int bits)
      : least_(least),
        shift_(std::max(static_cast<int>(std::bit_width(distance(most))) - bits, 0)) {}

  int64_t operator()(int64_t key) const { return static_cast<int64_t>(distance(key) >> shift_); }

 private:
  uint64_t distance(int64_t key) const { return static_cast<uint64_t>(key) - least_; }

  uint64_t least_;
  int shift_;
};

/// Inserts an item into the sorted items before `place`.
void insert(Item* items, int64_t place, Item item) {
  for (; place > 0 && item.key < items[place - 1].key; --place) items[place] = items[place - 1];
  items[place] = item;
}

void insertion_sort(Item* items, int64_t count) {
  for (int64_t i = 1; i < count; ++i) insert(items, i, items[i]);
}

// Not inlined, so that its large array of counters stays out of the recursion's stack frames.
[[gnu::noinline]] void distribute(Item* items, int64_t count, Item* spare, Digit digit,
                                  int64_t buckets) {
  std::array<int64_t, kBuckets> places;  // NOLINT(*-member-init): few may be needed.
  std::fill_n(places.begin(), buckets, 0);
  for (int64_t i = 0; i < count; ++i) ++places[digit(items[i].key)];
  std::exclusive_scan(places.begin(), places.begin() + buckets, places.begin(), int64_t{0});
  for (int64_t i = 0; i < count; ++i) spare[places[digit(items[i].key)]++] = items[i];
  std::copy_n(spare, count, items);
}

/// Puts the items that have the wanted ranks in their places.
void sort_items(Item* items, int64_t count, Item* spare, Window wanted) {
  if (count <= kFewItems) return insertion_sort(items, count);
  int64_t least = INT64_MAX, most = INT64_MIN;
  for (int64_t i = 0; i < count; ++i) {
    least = std::min(least, items[i].key);
    most = std::max(most, items[i].key);
  }
  if (least == most) return;
  const Digit digit(least, most,
                    std::min<int>(std::bit_width<uint64_t>(count) + 1, kMostDigitBits));
  distribute(items, count, spare, digit, digit(most) + 1);
  // Between the large buckets, one pass of insertion finishes all the small ones.
  int64_t done = 0;
  const auto finish_up_to = [&](int64_t end) {
    if (wanted.meets(done, end)) insertion_sort(items + done, end - done);
  };
  for (int64_t i = 0; i + kFewItems < count; ++i) {
    const int64_t bucket = digit(items[i].key);
    if (digit(items[i + kFewItems].key) != bucket) continue;
    finish_up_to(i);
    for (done = i + kFewItems; done < count && digit(items[done].key) == bucket;) ++done;
    if (wanted.meets(i, done)) sort_items(items + i, done - i, spare, wanted.from(i));
    i = done - 1;
  }
  finish_up_to(count);
}

template <class Key>
struct Row {
  const Key* keys;
  int64_t length;
  Window wanted;
  int64_t* positions;

  /// `items` has room for twice the row.
  void sort(Item* items, int workers) const {
    if (wanted.end <= kMostKept && wanted.end * 4 <= length) return keep_least(items);
    if (length > kLongRow) return divide(items, items + length, workers);
    for (int64_t i = 0; i < length; ++i) items[i] = {keys[i], i};
    sort_items(items, length, items + length, wanted);
    write(items, 0, length);
  }

  /// Whether equal keys make the choice or the order of the top-k positions ambiguous.
  bool has_ties() const {
    const auto key_at = [&](int64_t position) { return keys[position]; };
    const std::span chosen(positions, wanted.end);
    return std::ranges::adjacent_find(chosen, {}, key_at) != chosen.end() ||
           std::count(keys, keys + length, key_at(chosen.back())) > 1;
  }

  /// Ties decide which MoE experts a token is routed to, so they must be broken as in PyTorch. It
  /// uses the standard library's selection algorithms, which are slower than the sort above.
  void break_ties_as_pytorch(Item* items, int64_t padding) const {
    constexpr int64_t kLeastRatioForHeap = 64;
    const auto precedes = [](const Item& a, const Item& b) { return a.key < b.key; };
    const int64_t own = length - std::clamp<int64_t>(padding, 0, length - wanted.end);
    for (int64_t i = 0; i < own; ++i) items[i] = {keys[i], i};
    Item* last = items + wanted.end - 1;
    if (wanted.end * kLeastRatioForHeap <= own) {
      std::partial_sort(items, last + 1, items + own, precedes);
    } else {
      std::nth_element(items, last, items + own, precedes);
      std::sort(items, last, precedes);
    }
    write(items, 0, length);
  }

  /// Writes out the positions of the wanted ranks within [begin, end).
  void write(const Item* items, int64_t begin, int64_t end) const {
    for (int64_t rank = std::max(begin, wanted.begin); rank < std::min(end, wanted.end); ++rank) {
      positions[rank - wanted.begin] = items[rank].position;
    }
  }

  void keep_least(Item* items) const {
    const int64_t count = wanted.end;
    for (int64_t i = 0; i < count; ++i) insert(items, i, {keys[i], i});
    int64_t bar = items[count - 1].key;
    for (int64_t i = count; i < length; ++i) {
      if (keys[i] >= bar) continue;
      insert(items, count - 1, {keys[i], i});
      bar = items[count - 1].key;
    }
    write(items, 0, count);
  }

  void divide(Item* items, Item* spare, int workers) const {
    const auto for_shares = [&](const auto& work) {
      for_each_in_parallel(workers, workers, [&](int /*worker*/, int64_t share) {
        work(share, length * share / workers, length * (share + 1) / workers);
      });
    };
    Ints lows(workers), highs(workers);
    for_shares([&](int64_t share, int64_t begin, int64_t end) {
      Key least = keys[0], most = keys[0];
      for (int64_t i = begin; i < end; ++i) {
        least = std::min(least, keys[i]);
        most = std::max(most, keys[i]);
      }
      lows[share] = least;
      highs[share] = most;
    });
    const Digit digit(std::ranges::min(lows), std::ranges::max(highs), kMostDigitBits);

    // `places` first counts each thread's keys in each bucket, then says where its next one goes.
    Ints places(workers * kBuckets), starts{0};
    for_shares([&](int64_t share, int64_t begin, int64_t end) {
      int64_t* counts = &places[share * kBuckets];
      for (int64_t i = begin; i < end; ++i) ++counts[digit(keys[i])];
    });
    int64_t first = kBuckets, last = 0;
    for (int64_t bucket = 0, next = 0; bucket < kBuckets; ++bucket) {
      for (int share = 0; share < workers; ++share) {
        next += std::exchange(places[share * kBuckets + bucket], next);
      }
      if (wanted.meets(starts.back(), next)) {
        first = std::min(first, bucket);
        last = bucket;
      }
      starts.push_back(next);
    }
    for_shares([&, first, last](int64_t share, int64_t begin, int64_t end) {
      int64_t* next = &places[share * kBuckets];
      for (int64_t i = begin; i < end; ++i) {
        const int64_t bucket = digit(keys[i]);
        if (static_cast<uint64_t>(bucket - first) <= static_cast<uint64_t>(last - first)) {
          items[next[bucket]++] = {keys[i], i};
        }
      }
    });
    for_each_in_parallel(last + 1 - first, workers, [&](int /*worker*/, int64_t task) {
      const int64_t begin = starts[first + task], end = starts[first + task + 1];
      sort_items(items + begin, end - begin, spare + begin, wanted.from(begin));
      write(items, begin, end);
    });
  }
};

/// With null `ranks`, this computes `topk`, and `padding` may be set.
template <class Key>
void sort_all(const TensorView& keys, const int64_t* ranks, const int64_t* padding,
              const TensorView& positions, CallFrame& frame) {
  constexpr int64_t kKeysForWorker = 4096;
  const int64_t length = keys.shape.back(), count = positions.shape.back();
  const int64_t rows = positions.count() / count;
  const auto workers =
      static_cast<int>(std::clamp<int64_t>(rows * length / kKeysForWorker, 1, frame.threads));
  // Threads take whole rows, unless those are few and long.
  const int across = length > kLongRow && rows < 4 * workers && count > kMostKept
                         ? 1
                         : static_cast<int>(std::min<int64_t>(rows, workers));
  frame.scratch.reserve(across * 2 * length * int64_t{sizeof(Item)}, frame.device);
  for_each_in_parallel(rows, across, [&](int worker, int64_t r) {
    const int64_t first = ranks == nullptr ? 0 : std::clamp<int64_t>(ranks[r], 0, length - count);
    const Row<Key> row{static_cast<const Key*>(keys.data) + r * length,
                       length,
                       {first, first + count},
                       static_cast<int64_t*>(positions.data) + r * count};
    Item* items = static_cast<Item*>(frame.scratch.data()) + worker * 2 * length;
    row.sort(items, across == 1 ? workers : 1);
    if (ranks == nullptr && row.has_ties()) {
      row.break_ties_as_pytorch(items, padding == nullptr ? 0 : padding[r]);
    }
  });
}

void sort_any(const TensorView& keys, const int64_t* ranks, const int64_t* padding,
              const TensorView& positions, CallFrame& frame) {
  if (positions.count() == 0) return;
  (keys.dtype == DType::I32 ? sort_all<int32_t> : sort_all<int64_t>)(keys, ranks, padding,
                                                                     positions, frame);
}

}  // namespace

void sort_rows(const builtin::Sort<InCall>& call, CallFrame& frame) {
  sort_any(*call.keys, static_cast<const int64_t*>(call.ranks->data), nullptr, *call.positions,
           frame);
}

void top_k_of_rows(const builtin::TopK<InCall>& call, CallFrame& frame) {
  const void* padding = call.padding.empty() ? nullptr : call.padding[0]->data;
  sort_any(*call.keys, nullptr, static_cast<const int64_t*>(padding), *call.positions, frame);
}

}  // namespace flambeau
