// The linear recurrence of Mamba, Mamba2 and the delta rule, over the states in a paged cache.
#pragma once

#include "graph/ops/rules.h"
#include "loops/writer.h"

namespace flambeau {

/// (pool, runs, saves, query [tokens, G, K], key [tokens, G, K], value [tokens, H, V],
/// decay [tokens, H, K or 1, V or 1], [beta [tokens, H]]) to the pool with the new states, and
/// [tokens, H, V]. The pool and the tables come from the cache, as abi/kv_cache_layout.h describes.
///
/// Each head has a state S of [K, V], and consecutive heads share a query and a key. For each
/// token:
///   S = S * decay
///   u = value, or with the delta rule (value - key . S) * beta
///   S = S + key x u
///   result = query . S
/// It goes token by token, so a result has the same bits however its sequence is cut into steps.
struct Recurrence {
  enum Operand : uint8_t { kPool, kRuns, kSaves, kQuery, kKey, kValue, kDecay, kBeta };

  static constexpr std::string_view name = "recurrence";
  static auto fields() { return std::tuple{}; }
  bool operator==(const Recurrence&) const = default;
  static constexpr bool updates_base = true;

  static Types infer(Operands& in);
  static Access access(int64_t operand) {
    return operand < kQuery ? Access::Stored : operand < kValue ? Access::Hot : Access::Once;
  }
  static Cost cost(const Tensors& in);
  /// The first result holds the pool on entry.
  static void write(Writer& w, const Tensors& in, const Arrays& out);
};

/// Reads the tables of a group of recurrent layers. Every index that it returns is in bounds or
/// kNoPage, whatever the tables hold.
class StateTables {
 public:
  /// `in` starts with the pool, the runs and the saves.
  explicit StateTables(const Tensors& in)
      : pages_(in[Recurrence::kPool].size(0)),
        runs_(in[Recurrence::kRuns]),
        saves_(in[Recurrence::kSaves]) {}

  const Expr& runs() const { return runs_.size(0); }
  Expr first_token(const Expr& run) const { return within(runs_({run, 0}), 0, saves_.size(0)); }
  Expr token_count(const Expr& run) const {
    return within(runs_({run, 1}), 0, saves_.size(0) - first_token(run));
  }
  Expr page_before(const Expr& run) const { return within(runs_({run, 2}), -1, pages_ - 1); }
  Expr run_of(const Expr& token) const { return within(saves_({token, 0}), 0, runs() - 1); }
  Expr page_after(const Expr& token) const { return within(saves_({token, 1}), -1, pages_ - 1); }

 private:
  static Expr within(const Expr& entry, const Expr& least, const Expr& most) {
    return max(min(cast(DType::Index, entry), most), least);
  }

  Expr pages_;
  Tensor runs_, saves_;
};

}  // namespace flambeau
