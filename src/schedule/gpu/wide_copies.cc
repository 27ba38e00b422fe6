#include "schedule/gpu/wide_copies.h"

#include <unordered_set>
#include <utility>

#include "abi/kernel.h"
#include "expr/traverse.h"
#include "loops/writer.h"

namespace flambeau::gpu {
namespace {

/// More would take too many registers.
constexpr int64_t kMostNeighbours = 8, kLongestLoop = 32;

/// The loads that evaluating `e` is sure to make.
void collect_sure_loads(const Expr& e, std::unordered_set<Expr>& seen, Exprs& loads) {
  if (!seen.insert(e).second) return;
  if (e.kind() == Kind::Guard) return collect_sure_loads(e.arg(0), seen, loads);
  if (e.kind() == Kind::Load) loads.push_back(e);
  for (const Expr& arg : e.args()) collect_sure_loads(arg, seen, loads);
}

/// One short loop of lets and stores.
class LoopWidener {
 public:
  LoopWidener(For& loop, const Exprs& aligned) : loop_(loop), aligned_(aligned) {
    for (Stmt& stmt : loop.body) {
      if (auto* let = std::get_if<Let>(&stmt.node)) {
        changing_.push_back(let->name);
        values_.push_back(&let->value);
      } else {
        auto& store = std::get<Store>(stmt.node);
        changing_.push_back(store.element.arg(0));
        values_.push_back(&store.value);
        stored_.push_back(&store.element);
      }
    }
  }

  /// What must come before the loop, and after it.
  std::pair<Block, Block> widen() && {
    widen_loads();
    for (Expr* element : stored_) widen_store(*element);
    return {std::move(before_), std::move(after_)};
  }

 private:
  /// The elements that the loop takes of one buffer.
  struct Run {
    Expr first, offset;
    int64_t count, in_copy;
  };

  std::optional<Run> run_of(const Expr& element) const {
    const Expr &k = loop_.counter, &index = element.arg(1);
    const auto moves_index = [&](const Expr& e) { return depends_on(index, e); };
    if (!contains(aligned_, element.arg(0)) || std::ranges::any_of(changing_, moves_index)) {
      return std::nullopt;
    }
    const Expr first = substitute(index, {{k, 0}}), offset = index - first;
    const auto last = substitute(offset, {{k, k.extent() - 1}}).as_int();
    if (!last || *last >= kLongestLoop || !proved(in_range(offset, *last + 1)) ||
        free_variables(offset) != Exprs{k}) {
      return std::nullopt;
    }
    const int64_t size = size_of(element.type());
    for (int64_t n = kWidestLoad / size; n > 1 && n * size >= 4; n /= 2) {
      if ((*last + 1) % n == 0 && (first % n).is(0)) return Run{first, offset, *last + 1, n};
    }
    return std::nullopt;
  }

  Array own_array(const Expr& element, const Run& run) {
    const Expr memory = buffer("run", element.type());
    before_.push_back({Allocate{memory, run.count}});
    return {memory};
  }

  void widen_loads() {
    std::unordered_set<Expr> seen;
    Exprs loads;
    for (const Expr* value : values_) collect_sure_loads(*value, seen, loads);
    ExprMap replacements;
    for (const Expr& element : loads) {
      const std::optional<Run> run = run_of(element);
      if (!run || contains(changing_, element.arg(0))) continue;
      const Array own = own_array(element, *run), source{element.arg(0)};
      for (int64_t i = 0; i < run->count; i += run->in_copy) {
        before_.push_back({WideCopy{own[i], source[run->first + i], run->in_copy}});
      }
      replacements.emplace(element, own[run->offset]);
    }
    for (Expr* value : values_) *value = substitute(*value, replacements);
  }

  void widen_store(Expr& element) {
    const std::optional<Run> run = run_of(element);
    const Array destination{element.arg(0)};
    const auto reads = [&](const Expr* value) { return depends_on(*value, destination.memory); };
    if (!run || run->offset != loop_.counter || std::ranges::any_of(values_, reads) ||
        std::ranges::count(changing_, destination.memory) != 1) {
      return;
    }
    const Array own = own_array(element, *run);
    for (int64_t i = 0; i < run->count; i += run->in_copy) {
      after_.push_back({WideCopy{destination[run->first + i], own[i], run->in_copy}});
    }
    element = own[loop_.counter];
  }

  For& loop_;
  const Exprs& aligned_;
  Exprs changing_;  ///< The names that the loop binds, and the memory that it writes.
  std::vector<Expr*> values_, stored_;
  Block before_, after_;
};

bool is_short_and_straight(const For& loop) {
  return loop.lanes == 0 && loop.counter.extent().as_int().value_or(INT64_MAX) <= kLongestLoop &&
         std::ranges::all_of(loop.body, [](const Stmt& stmt) {
           return std::holds_alternative<Let>(stmt.node) ||
                  std::holds_alternative<Store>(stmt.node);
         });
}

void widen_block(Block& block, const Exprs& aligned) {
  for (Stmt& stmt : std::exchange(block, {})) {
    Block before, after;
    if (auto* branch = std::get_if<If>(&stmt.node)) {
      widen_block(branch->then, aligned);
      widen_block(branch->otherwise, aligned);
    } else if (auto* loop = std::get_if<For>(&stmt.node)) {
      if (is_short_and_straight(*loop)) {
        std::tie(before, after) = LoopWidener(*loop, aligned).widen();
      } else {
        widen_block(loop->body, aligned);
      }
    }
    before.push_back(std::move(stmt));
    block = joined(joined(std::move(block), before), after);
  }
}

}  // namespace

int64_t elements_in_load(const Target& target, const Expr& e, const Expr& count) {
  int64_t n = 1;
  for (const Expr& element : nodes_of(e, Kind::Load)) {
    n = std::max(n, target.vector_bytes / size_of(element.type()));
  }
  n = std::min(n, kMostNeighbours);
  while (!(count % n).is(0)) n /= 2;
  return n;
}

Kernel use_wide_copies(Kernel kernel, const Target& target) {
  if (target.vector_bytes == 0) return kernel;
  const Exprs shared = mapped(kernel.shared, [](const Allocate& each) { return each.memory; });
  widen_block(kernel.body, joined(kernel.buffers, shared));
  return kernel;
}

}  // namespace flambeau::gpu
