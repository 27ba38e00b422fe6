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
/// The second half of `cse_and_dce`, for one function.
Function eliminate_dead_code(Function function);

/// Makes matmuls and lookups read the half weights that a program widens for them.
Module defer_widening(Module module);

/// Moves what depends on constants alone into `prepare`. What would be larger stored than its
/// operands, such as a broadcast, stays in `main`.
Module fold_constants(Module module);

/// Makes each node compute only the positions that are read of it, where those are few.
Module move_slices_upstream(Module module);

/// Makes one matmul of those that multiply the same input by constants. Those of the modules
/// `apart` stay as they are.
Module merge_projections(Module module, const ModulePatterns& apart = {});

/// Folds a constant scale and shift into the convolution before it.
Module fold_batch_norms(Module module);

/// Makes one operator of attention that is spelled out as two matmuls around a softmax.
Module find_attention(Module module);

// Quantising passes. Those in passes/quantise/ make a Dequantise of a weight, and `lower_quantised`
// then makes contractions of integers.

struct Layer;

struct QuantisePlan {
  /// What weights are rounded to. With nothing, neither weights nor activations are rounded.
  std::optional<FormatPair> formats;
  ModulePatterns keep = {};
  /// What one of their multiply-adds takes, beside one of float32. With zero, no convolution goes
  /// by Winograd's method.
  double cost_of_product = 0;
  /// For a layer that the program has quantised to bytes on both sides.
  FormatPair bytes = formats_for(Quantisation::W8A8, {});

  /// Winograd's method, in float32, may save more than integers do. Zero if it does not.
  int64_t winograd_side(const Layer& layer, const Tensor& weight) const;
};

/// Finds the weights that the program makes from bytes. It must see those before constant folding
/// does.
Module find_dequantise(Module module, const ModulePatterns& keep = {});

/// Rounds the constant weights of matmuls, convolutions and embeddings to integers.
Module quantise_weights(Module module, const QuantisePlan& plan);
/// The operand that it would round, if that were constant.
std::optional<Value> rounded_operand(const Node& node);

/// Leaves no Dequantise.
Module lower_quantised(Module module, const QuantisePlan& plan);

/// Joins each kernel that only quantises to the one that makes its operand. It follows `fuse`.
Module fuse_quantisers(Module module);

// Lowering passes, in passes/lower/. They choose how a target computes an operator.

/// Leaves only real values. It runs first, for every target, so no other pass meets a complex one.
Module lower_complex(Module module);

/// Turns the group norm of a large image into sums that suit any layout, and a pointwise map.
Module split_group_norms(Module module);

struct ContractionPlan {
  /// A CPU's kernels read the right operand from panels. A GPU's read it as it lies, and have no
  /// direct or Winograd convolution.
  bool packs_weights = true;
  /// What each kind may round float32 operands to.
  const NumberFormat* matmuls = &number_format("full");
  const NumberFormat* convolutions = &number_format("full");
  /// Whether Winograd's filters are made on each call, and not stored.
  bool prefers_size = false;
};

/// Turns matmuls and convolutions into contractions. A convolution works on channels-last data, by
/// im2col, by Winograd's method or directly.
Module lower_contractions(Module module, const ContractionPlan& plan = {});

/// Makes the other readers of a weight that `prepare` packs read the packed copy, so that a tied
/// embedding is stored once.
Module share_packed_weights(Module module);

/// Turns the large products of a GPU into calls of cuBLASLt, if the backend has that.
Module use_cublas(Module module, Backend backend);

/// Turns sorts and selections into calls of the runtime, for a CPU.
Module lower_sorts(Module module);

/// Makes the query heads that share a KV head (GQA) into queries of one head, where they are few.
Module fold_query_heads(Module module);

/// Splits the keys of attention with few queries among tasks.
Module split_keys(Module module);

/// What computes the pieces of a long reduction: a few cores, or many blocks of threads.
enum class Workers : uint8_t { Cores, Blocks };
/// Cuts long reductions into pieces that run in parallel, and for blocks long scans too.
Module split_reductions(Module module, Workers workers);

/// Cuts up each formula that reads more tensors than that.
Module limit_operands(Module module, int64_t most);

// Passes that make kernels. passes/bufferize.h then gives their results memory.

/// Moves checks ahead of the updates of inputs, which can then be made in place.
Module hoist_checks(Module module);

/// Gives each result of each function memory of its own, copying where it has none.
Module own_results(Module module);

/// A Fused node that does what `nodes` do, over values of its own.
Node make_kernel(std::vector<Node> nodes);
/// Puts every computation into a Fused node, with as many others as is profitable. No fusion
/// gives a kernel more than `most_operands`.
Module fuse(Module module, int64_t most_operands = INT64_MAX);
/// Puts every computation into a Fused node of its own.
Module fuse_nothing(Module module);

/// Gathers the checks on data where a GPU's host must know their outcome, so that it waits once.
Module defer_checks(Module module);

/// Stores each kernel's result with its axes in the order that the kernel's main operand has
/// them. What follows a convolution therefore stays channels-last, and transposes cost nothing.
Module choose_layouts(Module module);

}  // namespace flambeau
