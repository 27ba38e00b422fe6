// The passes over graph IR. The lists in driver/passes.cc say which run and in what order.
#pragma once

#include "graph/ir.h"
#include "passes/module_patterns.h"
#include "passes/quantise/schemes.h"

namespace flambeau {

// Simplifying passes, in passes/simplify/. They suit any target.

/// Merges nodes that compute the same thing, and then removes nodes and constants that nothing
/// needs. Assertions are always needed.
Module cse_and_dce(Module module);
/// Only the dead code elimination of `cse_and_dce`, for one function.
Function eliminate_dead_code(Function function);

/// Where a program casts a half-precision weight to float32 for a matmul or a lookup, makes that
/// operator read the half-precision weight itself.
Module defer_widening(Module module);

/// Moves nodes that depend only on constants into `prepare`. A node whose result is larger than its
/// operands, such as a broadcast, stays in `main`.
Module fold_constants(Module module);

/// Where only a few positions of a node's result are read, makes the node compute only those.
Module move_slices_upstream(Module module);

/// Merges matmuls that multiply the same input by constant weights. Matmuls in the modules that
/// `apart` matches are not merged.
Module merge_projections(Module module, const ModulePatterns& apart = {});

/// Folds a constant scale and shift into the convolution before it.
Module fold_batch_norms(Module module);

/// Replaces attention that is written as two matmuls around a softmax with one Attention operator.
Module find_attention(Module module);

// Quantising passes. The first ones, in passes/quantise/, replace a weight with a Dequantise of
// integers. `lower_quantised`, in passes/lower/, then turns its layers into integer contractions.

struct Layer;

/// How one layer is quantised.
struct Rounding {
  /// With bfloat16, both operands are simply cast.
  FormatPair formats;
  /// A constant of `activation_totals`, if the layer was calibrated.
  std::optional<Value> totals = std::nullopt;
};

struct QuantisePlan {
  /// The formats that activations and weights are rounded to. If unset, neither is rounded.
  std::optional<FormatPair> formats;
  ModulePatterns keep = {};
  /// The processor that the choice of Winograd's method is made for. If unset, no quantised
  /// convolution uses that method.
  std::optional<Target> processor = std::nullopt;
  /// The formats for a layer whose weights and activations both have 8 bits.
  FormatPair bytes = formats_for(Quantisation::W8A8, {});
  /// If set, some layers were chosen by measuring. They have their own rounding, by their results.
  std::optional<ByValue<Rounding>> chosen = std::nullopt;

  /// The side of the Winograd tile, if Winograd's method in float32 is faster than the integer
  /// contraction. Otherwise zero.
  int64_t winograd_side(const Layer& layer, const Tensor& weight, const FormatPair& rounded) const;
};

/// Finds the weights that the program itself dequantises from 8-bit integers. It must run before
/// constant folding, which would turn them into floats. Where a layer reads a checkpoint's
/// Dequantise through views, it moves the views to the parts.
Module find_dequantise(Module module, const ModulePatterns& keep = {});

/// Rounds the constant weights of matmuls, convolutions and embeddings to integers.
Module quantise_weights(Module module, const QuantisePlan& plan);
/// The operand of `node` that `quantise_weights` would round, if that operand were constant.
std::optional<Value> rounded_operand(const Node& node);

struct QuantisableLayer {
  Node node;
  Value weight;
  bool is_table;           ///< Whether any layer looks the weight's rows up.
  bool is_nested = false;  ///< Whether it is in a branch or a loop, and so may not run.
};
/// The layers that `quantise_weights` would round, in order.
std::vector<QuantisableLayer> quantisable_layers(const Module& module, const QuantisePlan& plan);

/// Turns each layer whose weight is a Dequantise into a contraction that reads the integers. Any
/// other Dequantise is replaced by its formula.
Module lower_quantised(Module module, const QuantisePlan& plan);

/// Merges each kernel that only quantises into the kernel that produces its operand. It runs after
/// `fuse`.
Module fuse_quantisers(Module module);

/// Likewise for each kernel that only converts to a narrower type. The producer then has several
/// results.
Module fuse_conversions(Module module);

// Lowering passes, in passes/lower/. They choose how a target computes an operator.

/// Replaces complex values with pairs of real ones. It runs first, for every target, so no other
/// pass sees a complex value.
Module lower_complex(Module module);

/// Turns the group norm of a large image into sums that suit any layout, and a pointwise map.
Module split_group_norms(Module module);

/// Splits a convolution by the taps of its window, if many lie in the padding or it is 3-D.
Module split_windows(Module module);

struct ContractionPlan {
  /// A CPU's kernels read the right operand from packed panels. A GPU's kernels read it unpacked;
  /// they have no Winograd convolution, and only a depthwise one is direct.
  bool packs_weights = true;
  /// The formats that matmuls and convolutions may round float32 operands to.
  const NumberFormat* matmuls = &number_format("full");
  const NumberFormat* convolutions = &number_format("full");
  /// Whether Winograd's filter transform is computed on each call instead of being stored.
  bool prefers_size = false;
  /// With AMX, bfloat16 operands are multiplied as they are, and attention rounds as matmuls do.
  bool has_amx = false;

  /// The format for operands of this type, where float32 may be rounded to `allowed`.
  const NumberFormat& format_for(DType dtype, const NumberFormat* allowed) const;
};

/// Turns matmuls and convolutions into contractions. A convolution works on channels-last data, by
/// im2col, by Winograd's method or directly.
Module lower_contractions(Module module, const ContractionPlan& plan = {});

/// When `prepare` packs a weight, makes the weight's other readers use the packed copy too, so that
/// a tied embedding is stored once.
Module share_packed_weights(Module module);

/// Turns large matrix products into calls of cuBLASLt, if the backend is CUDA.
Module use_cublas(Module module, Backend backend);

/// Turns sorts and selections into calls of the runtime, for a CPU.
Module lower_sorts(Module module);

/// With few queries, treats the query heads that share a KV head (GQA) as more queries of one head.
Module fold_query_heads(Module module);

/// Split-KV: divides the keys among tasks, for paged attention and for dense attention with few
/// queries.
Module split_keys(Module module);

/// With AMX, lets dense attention with many queries multiply in the format of the plan's matmuls.
Module round_attention(Module module, const ContractionPlan& plan);

/// What computes the pieces of a long reduction: a few cores, or many blocks of threads.
enum class Workers : uint8_t { Cores, Blocks };
/// Cuts long reductions into pieces that run in parallel. For Workers::Blocks it cuts long scans
/// too.
Module split_reductions(Module module, Workers workers);

/// Splits each formula that reads more than `most` tensors.
Module limit_operands(Module module, int64_t most);

// Passes that make kernels. passes/bufferize.h then gives their results memory.

/// Moves checks ahead of writes to the inputs, so that those writes can be made in place.
Module hoist_checks(Module module);

/// Gives each result of each function memory of its own, by inserting a copy where needed.
Module own_results(Module module);

/// Puts every computation into a Fused node, with as many others as is profitable. No fusion
/// gives a kernel more than `most_operands`.
Module fuse(Module module, int64_t most_operands = INT64_MAX);
/// Puts every computation into a Fused node of its own.
Module fuse_nothing(Module module);

/// Delays checks on tensor data until the host needs their outcome, so that it waits for the GPU
/// only once.
Module defer_checks(Module module);

/// Stores each kernel's result with its axes in the same memory order as the kernel's main operand.
/// What follows a convolution therefore stays channels-last, and transposes cost nothing.
Module choose_layouts(Module module);

}  // namespace flambeau
