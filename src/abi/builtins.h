// The runtime's built-in functions, each with the one signature that the compiler and the runtime
// both use. Stored artifacts depend on the names, and on the order in which operands are declared.
//
// Each signature is a template over a `Side`, which defines the types Input, Output, Number and
// Text: graph values for the compiler (graph/calls.h), and tensors for the runtime
// (runtime/vm/callees.h). `declare` passes each operand to a visitor, with a type name if the
// operand is an opaque object.
#pragma once

#include <string_view>
#include <vector>

#include "abi/kv_cache_layout.h"

namespace flambeau::builtin {

struct Traits {
  std::string_view name;
  /// The results are in memory that the function owns, and it also reports their sizes.
  bool returns_borrowed = false;
  bool writable = false;  ///< The model may update that memory in place.
  bool is_pure = false;   ///< It does nothing but compute its results.
  /// Its effect is kept only if the whole call succeeds, so it may run before a check that fails.
  bool is_provisional = false;
  /// If false, the function takes host tensors, which are copied from and to a GPU as needed. A
  /// function that takes device memory may queue work on the device only if it is pure.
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

/// Makes room in a paged cache for `counts[i]` more tokens of each of `sequences`, `tokens` in all.
/// Returns each new token's position in its sequence, and the tables of abi/kv_cache_layout.h.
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

/// For cross-attention: returns a block table and a token table through which the new tokens of the
/// step's i-th sequence attend to the whole of the sequence `sources[i]`.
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

/// Returns the tables of one group of layers. BeginStep returns only those of the first group.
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

/// Returns a layer's pool, into which the model writes new keys and values of shape [tokens,
/// kv_heads, head_dim].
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

/// Returns the runs and the saves of a group of recurrent layers.
template <class Side>
struct ReadStates {
  static constexpr Traits kTraits{
      .name = "flambeau.cache.states", .returns_borrowed = true, .is_provisional = true};
  Side::Input step;
  Side::Number group;
  Side::Output runs, saves;

  void declare(auto& v) {
    v.input(step, kStepType);
    v.number(group);
    v.output(runs);
    v.output(saves);
  }
};

/// Returns a recurrent layer's pool, into which the model writes new states of `elements` floats.
template <class Side>
struct OpenStates {
  static constexpr Traits kTraits{.name = "flambeau.cache.open_states",
                                  .returns_borrowed = true,
                                  .writable = true,
                                  .is_provisional = true,
                                  .takes_device_memory = true};
  Side::Input step;
  Side::Number layer, elements;
  Side::Output pool;

  void declare(auto& v) {
    v.input(step, kStepType);
    v.number(layer);
    v.number(elements);
    v.output(pool);
  }
};

/// Says that the new keys and values, or the new states, are in the pool.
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

/// Adds the step's new tokens to the lengths of its sequences.
template <class Side>
struct CommitStep {
  static constexpr Traits kTraits{.name = "flambeau.cache.commit"};
  Side::Input step;

  void declare(auto& v) { v.input(step, kStepType); }
};

/// A stable argsort of each row of int32 or int64 keys. It returns only a slice of each row's
/// sorted positions, which starts at that row's entry of `ranks`.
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

/// For each row of int32 or int64 keys, the positions of the k smallest, in order. Ties are broken
/// as by PyTorch's `topk` on a CPU.
template <class Side>
struct TopK {
  static constexpr Traits kTraits{.name = "flambeau.top_k", .is_pure = true};
  Side::Input keys;
  /// None, or for each row the number of keys at its end that PyTorch's row would not have.
  std::vector<typename Side::Input> padding;
  Side::Output positions;

  void declare(auto& v) {
    v.input(keys);
    v.inputs(padding);
    v.output(positions);
  }
};

/// Returns two int64s that are unique within the session: a key for Philox, and the upper half of
/// its counter. It is not pure, so a draw is never merged, folded or dropped.
template <class Side>
struct Draw {
  static constexpr Traits kTraits{.name = "flambeau.random.draw", .is_provisional = true};
  Side::Output words;

  void declare(auto& v) { v.output(words); }
};

/// cuBLASLt's product of [batch..., M, K] and [batch..., K, N], which may be stored transposed.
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
