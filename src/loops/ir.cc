#include "loops/ir.h"

#include <unordered_set>
#include <utility>

#include "base/containers.h"
#include "base/error.h"
#include "expr/traverse.h"

namespace flambeau {
namespace {

constexpr int64_t kCacheLine = 64;

/// Walks a kernel, checking its rules and noting the variables that nothing binds.
class Checker {
 public:
  explicit Checker(const Kernel& kernel) {
    scope_.bound.insert(kernel.buffers.begin(), kernel.buffers.end());
    require(kernel.task.is_counter(), "the task of a kernel must be a counter");
    use(kernel.task.extent());
    use(kernel.work);
    for (const Scratch& scratch : kernel.scratch) {
      use(scratch.count);
      scope_.bound.insert(scratch.memory);
    }
    require(kernel.thread.is_counter() && kernel.thread.extent().as_int() > 0,
            "a block has a fixed number of threads");
    for (const Allocate& shared : kernel.shared) scope_.bound.insert(shared.memory);
    scope_.bound.insert({kernel.task, kernel.thread});
    if (kernel.threads() > 1) scope_.by_thread = {kernel.thread};
    check(kernel.body);
  }

  const Exprs& unbound() const { return unbound_; }

 private:
  struct Scope {
    std::unordered_set<Expr> bound;
    Exprs varying;              ///< What differs between lanes; empty outside a vector loop.
    Exprs by_thread;            ///< What may differ between the threads of a block.
    bool has_diverged = false;  ///< Whether only some of those threads may get here.
  };

  void check(const Block& block) {
    const Scope outer = scope_;
    for (const Stmt& stmt : block) std::visit([&](const auto& node) { check(node); }, stmt.node);
    scope_ = outer;
  }

  void check(const For& loop) {
    require(loop.counter.is_counter(), "a loop runs over a counter");
    use_uniform(loop.counter.extent(), "the extent of a loop");
    const Scope outer = scope_;
    if (loop.lanes != 0) {
      require(scope_.varying.empty(), "vector loops cannot nest");
      require(proved(loop.counter.extent() <= loop.lanes), "the extent ", loop.counter.extent(),
              " may not fit in ", loop.lanes, " lanes");
      scope_.varying.push_back(loop.counter);
    }
    scope_.bound.insert(loop.counter);
    scope_.has_diverged |= differs_by_thread(loop.counter.extent());
    check(loop.body);
    scope_ = outer;
  }

  void check(const If& branch) {
    require(branch.condition.type() == DType::Bool, "a condition must be a bool");
    use_uniform(branch.condition, "the condition of a branch");
    const bool outer = std::exchange(scope_.has_diverged,
                                     scope_.has_diverged || differs_by_thread(branch.condition));
    check(branch.then);
    check(branch.otherwise);
    scope_.has_diverged = outer;
  }

  void check(const Let& let) {
    require(let.name.type() == let.value.type(), let.name, " is ", let.name.type(),
            " but its value is ", let.value.type());
    use(let.value);
    if (varies(let.value)) scope_.varying.push_back(let.name);
    if (differs_by_thread(let.value)) scope_.by_thread.push_back(let.name);
    scope_.bound.insert(let.name);
  }

  void check(const Allocate& allocation) {
    require(allocation.count > 0, "an allocation cannot be empty");
    if (!scope_.varying.empty()) scope_.varying.push_back(allocation.memory);
    if (!scope_.by_thread.empty()) scope_.by_thread.push_back(allocation.memory);
    scope_.bound.insert(allocation.memory);
  }

  void check(const Store& store) {
    require(store.element.kind() == Kind::Load, "only an element can be stored to");
    require(store.element.type() == store.value.type(), "cannot store ", store.value.type(), " to ",
            store.element.arg(0), ", which holds ", store.element.type());
    use(store.element);
    use(store.value);
  }

  void check(const Prefetch& prefetch) {
    require(prefetch.element.kind() == Kind::Load, "only an element can be prefetched");
    use_uniform(prefetch.element, "a prefetch");
  }

  void check(const Barrier& /*barrier*/) const {
    require(!scope_.has_diverged, "some threads may not reach a barrier");
  }

  void check(const Shuffle& shuffle) {
    require(!scope_.has_diverged, "some threads may not reach a shuffle");
    require(0 < shuffle.mask && shuffle.mask < kWarpLanes, "a shuffle must stay in its warp");
    check(Let{shuffle.name, shuffle.value});
    scope_.by_thread.push_back(shuffle.name);
  }

  void check(const Mma& mma) {
    require(!scope_.has_diverged, "some threads may not reach an mma");
    require(mma.sums.size() == 4 && mma.left.size() == 4 && mma.right.size() == 2,
            "an mma takes four sums, and four and two words");
    for (const Expr& sum : mma.sums) check(Store{sum, cast(DType::F32, 0)});
    for (const Expr& word : joined(mma.left, mma.right)) {
      require(word.type() == DType::I32, "a word of an mma is an int32");
      use(word);
    }
  }

  void check(const WideCopy& copy) {
    require(copy.from.kind() == Kind::Load, "only elements can be copied");
    require(copy.count <= 16 && copy.count > 0 &&
                contains(Ints{4, 8, 16}, copy.count * size_of(copy.from.type())),
            "a wide copy takes 4, 8 or 16 bytes");
    check(Store{copy.to, copy.from});
  }

  void check(const Amx& amx) {
    require(amx.memory.empty() || amx.memory[0].kind() == Kind::Load,
            "only an element has an address");
    for (const Expr& e : amx.memory) use_uniform(e, "an operand of AMX");
  }

  bool differs_by_thread(const Expr& e) const {
    return std::ranges::any_of(scope_.by_thread, [&](const Expr& v) { return depends_on(e, v); });
  }

  bool varies(const Expr& e) const {
    return std::ranges::any_of(scope_.varying, [&](const Expr& v) { return depends_on(e, v); });
  }

  void use_uniform(const Expr& e, std::string_view role) {
    use(e);
    require(!varies(e), role, " differs between lanes: ", e);
  }

  void use(const Expr& e) {
    for (const Expr& node : nodes_of(e)) {
      require(node.kind() != Kind::Reduce, "a reduction must be lowered to loops");
      if (node.kind() == Kind::Load) {
        require(node.args().size() == 2, "buffers take one index");
        require(!contains(scope_.varying, node.arg(0)) || !varies(node.arg(1)),
                "the index of a lane's own memory differs between lanes");
      }
      if ((node.kind() != Kind::Var && node.kind() != Kind::Buffer) ||
          scope_.bound.contains(node)) {
        continue;
      }
      require(node.kind() == Kind::Var && !node.is_counter(), node->name,
              " is used outside its scope");
      if (!contains(unbound_, node)) unbound_.push_back(node);
    }
  }

  Scope scope_;
  Exprs unbound_;
};

}  // namespace

const Expr& thread_count() {
  static const Expr count = symbol("thread_count", {1, INT16_MAX});
  return count;
}

// A symbolic sum orders its terms by when each variable was created. This one is created before any
// other, or the generated code would depend on what the process had compiled before.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization,cert-err58-cpp)
namespace {
[[maybe_unused]] const Expr& oldest_symbol = thread_count();
}  // namespace

Exprs scratch_offsets(const Kernel& kernel) {
  Exprs offsets{0};
  for (const auto& [memory, count] : kernel.scratch) {
    offsets.push_back(offsets.back() +
                      ceil_div(count * size_of(memory.type()), kCacheLine) * kCacheLine);
  }
  return offsets;
}

Exprs verify(const Kernel& kernel) { return Checker(kernel).unbound(); }

}  // namespace flambeau
