// The runtime's built-in functions, each with the one signature that the compiler and the runtime
// both use. Stored artifacts depend on the names, and on the order in which operands are declared.
//
// A `Side` says what an Input, an Output, a Number and a Text are to its user: values of the graph
// in graph/calls.h, and tensors in runtime/vm/callees.h. `declare` shows each operand to a visitor,
// with the type of the object that it is, if it is no tensor.
#pragma once

#include <string_view>
#include <vector>

#include "abi/kv_cache_layout.h"

namespace flambeau::builtin {

struct Traits {
  std::string_view name;
  bool returns_borrowed =
      false;              ///< Its results lie in memory that it owns, and it gives their sizes.
  bool writable = false;  ///< The model may update that memory in place.
  bool is_pure = false;   ///< It does nothing but compute its results.
  /// Its effect counts only if the whole call succeeds, so it may run ahead of a failing check.
  bool is_provisional = false;
  /// Otherwise its tensors are in the host's memory, and are copied if the model's are not. One
  /// that takes a device's memory gives the device work only if it is pure.
  bool takes_device_memory = false;
};

/// Prints the text, where each "{}" stands for the next tensor, of int64 or float64.
template <class Side>
struct Print {
  static constexpr Traits kTraits{.name = "flambeau.print"};
  Side::Text text;
  std::vector<typename Side::Input> shown;

  void declare(auto& v) {
    v.text(text);
    v.inputs(shown);
  }
};

/// Makes room in a paged cache for `counts` more tokens of `sequences`, which are `tokens` in all.
/// Gives each one's position in its sequence, and the tables of abi/kv_cache_layout.h.
template <class Side>
struct BeginStep {
  static constexpr Traits kTraits{
      .name = "flambeau.cache.begin", .returns_borrowed = true, .is_provisional = true};
  Side::Input cache, sequences, counts;
  Side::Number tokens;
  Side::Output step, positions, block_table, token_table, query_tiles;

  void declare(auto& v) {
    v.input(cache, kCacheType);
    v.input(sequences);
    v.input(counts);
    v.number(tokens);
    v.output(step, kStepType);
    for (auto* table : {&positions, &block_table, &token_table, &query_tiles}) v.output(*table);
  }
};

/// Gives a block table and a table of tokens by which the new tokens of each of the step's
/// sequences see the whole of another, its entry of `sources`. That is cross-attention.
template <class Side>
struct ReadSources {
  static constexpr Traits kTraits{
      .name = "flambeau.cache.read", .returns_borrowed = true, .is_provisional = true};
  Side::Input step, sources;
  Side::Output block_table, token_table;

  void declare(auto& v) {
    v.input(step, kStepType);
    v.input(sources);
    v.output(block_table);
    v.output(token_table);
  }
};

/// Lends the tables of another group of layers than the first, whose tables BeginStep gives.
template <class Side>
struct ReadGroup {
  static constexpr Traits kTraits{
      .name = "flambeau.cache.group", .returns_borrowed = true, .is_provisional = true};
  Side::Input step;
  Side::Number group;
  Side::Output block_table, token_table;

  void declare(auto& v) {
    v.input(step, kStepType);
    v.number(group);
    v.output(block_table);
    v.output(token_table);
  }
};

/// Lends a layer's pool, for the model to write new keys of [tokens, kv_heads, head_dim] to.
template <class Side>
struct OpenLayer {
  static constexpr Traits kTraits{.name = "flambeau.cache.open",
                                  .returns_borrowed = true,
                                  .writable = true,
                                  .is_provisional = true,
                                  .takes_device_memory = true};
  Side::Input step;
  Side::Number layer, window, tokens, kv_heads, head_dim;
  Side::Output pool;

  void declare(auto& v) {
    v.input(step, kStepType);
    for (auto* each : {&layer, &window, &tokens, &kv_heads, &head_dim}) v.number(*each);
    v.output(pool);
  }
};

/// Says that the new keys and values are in the pool.
template <class Side>
struct CloseLayer {
  static constexpr Traits kTraits{
      .name = "flambeau.cache.close", .is_provisional = true, .takes_device_memory = true};
  Side::Input step, pool;
  Side::Number layer;

  void declare(auto& v) {
    v.input(step, kStepType);
    v.input(pool);
    v.number(layer);
  }
};

/// Lengthens the step's sequences.
template <class Side>
struct CommitStep {
  static constexpr Traits kTraits{.name = "flambeau.cache.commit"};
  Side::Input step;

  void declare(auto& v) { v.input(step, kStepType); }
};

/// For each row of int32 or int64 keys, the positions of those whose ranks begin at the row's entry
/// of `ranks`. Equal keys keep their order.
template <class Side>
struct Sort {
  static constexpr Traits kTraits{.name = "flambeau.sort", .is_pure = true};
  Side::Input keys, ranks;
  Side::Output positions;

  void declare(auto& v) {
    v.input(keys);
    v.input(ranks);
    v.output(positions);
  }
};

/// For each row of int32 or int64 keys, the positions of the least, in order. Equal keys are chosen
/// and ordered as by PyTorch's `topk` on a CPU.
template <class Side>
struct TopK {
  static constexpr Traits kTraits{.name = "flambeau.top_k", .is_pure = true};
  Side::Input keys;
  Side::Output positions;

  void declare(auto& v) {
    v.input(keys);
    v.output(positions);
  }
};

/// Gives two int64s that no other draw of the session has: a key for Philox, and the upper half of
/// its counter. It is not pure, so a draw is never merged, folded or dropped.
template <class Side>
struct Draw {
  static constexpr Traits kTraits{.name = "flambeau.random.draw", .is_provisional = true};
  Side::Output words;

  void declare(auto& v) { v.output(words); }
};

/// cuBLASLt's product of [batch..., M, K] by [batch..., K, N], or by the transpose of that.
template <class Side>
struct LibraryMatmul {
  static constexpr Traits kTraits{
      .name = "flambeau.cublas.matmul", .is_pure = true, .takes_device_memory = true};
  Side::Input left, right;
  std::vector<typename Side::Input> bias;  ///< None, or one of [N].
  Side::Number is_transposed;
  Side::Text format;  ///< "tf32" lets it round float32 operands.
  Side::Output result;

  void declare(auto& v) {
    v.input(left);
    v.input(right);
    v.inputs(bias);
    v.number(is_transposed);
    v.text(format);
    v.output(result);
  }
};

}  // namespace flambeau::builtin
