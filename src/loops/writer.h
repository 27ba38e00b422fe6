// Writes a kernel statement by statement, in the order that they run.
#pragma once

#include <functional>

#include "loops/ir.h"
#include "loops/tensor.h"

namespace flambeau {

/// Flat memory, indexed as an array.
struct Array {
  Expr memory;
  Expr offset = 0;  ///< Of its first element in `memory`.

  Expr operator[](const Expr& i) const { return load(memory, {i + offset}); }
};

using Arrays = std::vector<Array>;

class Writer {
 public:
  using Body = std::function<void()>;
  using LoopBody = std::function<void(const Expr&)>;
  using NestBody = std::function<void(const Index&)>;

  explicit Writer(int64_t largest_stack_bytes = int64_t{64} << 10)
      : largest_stack_bytes_(largest_stack_bytes) {}

  /// Declares the kernel's parallel tasks, one for each index below `extents`, and returns the
  /// current task's index. Without this call there is one task.
  Index tasks(const Shape& extents, const Expr& work);
  /// Makes each task a block of `count` threads, and returns the current thread's index.
  Expr threads(int64_t count);
  Array shared(const std::string& name, DType type, int64_t count);
  void barrier() { kernel_.body.emplace_back(Barrier()); }
  Expr shuffle(const Expr& value, int64_t mask);
  void mma(Mma product) { kernel_.body.push_back({std::move(product)}); }
  void amx(Amx instruction) { kernel_.body.push_back({std::move(instruction)}); }

  void loop(const std::string& name, const Expr& extent, const LoopBody& body);
  void loops(const Shape& extents, const NestBody& body);
  /// A loop unrolled by `steps`, followed by a loop over the remainder. The body gets the first
  /// position and the number of positions to handle.
  void unrolled_loop(const Expr& extent, int64_t steps,
                     const std::function<void(const Expr&, int64_t)>& body);
  /// One vector of `lanes` lanes, of which the first `extent` are active.
  void vector(const Expr& extent, int64_t lanes, const LoopBody& body);
  /// A loop of whole vectors, and then a partial one. The extent must not be negative.
  void vector_loop(const Expr& extent, int64_t lanes, const LoopBody& body);
  void branch(const Expr& condition, const Body& then, const Body& otherwise = {});

  Expr let(const std::string& name, const Expr& value);
  /// On the stack if the count is a small constant, and otherwise in the task's scratch.
  Array allocate(const std::string& name, DType type, const Expr& count);
  Array scratch(const std::string& name, DType type, const Expr& count);
  /// A mutable scalar: returns a Load that `store` accepts.
  Expr cell(const std::string& name, const Expr& initial);
  void store(const Expr& element, const Expr& value);
  /// Prefetches the memory `ahead` elements past the Load `element`. Does nothing for a constant.
  void prefetch(const Expr& element, const Expr& ahead = 0);

  /// Whether every counter that `e` needs belongs to an open loop.
  bool can_evaluate(const Expr& e) const;
  bool in_vector() const { return in_vector_; }

  Kernel finish(std::string name, Exprs buffers);

 private:
  Block nested(const Body& body);
  void open(const Expr& counter, int64_t lanes, const LoopBody& body);

  int64_t largest_stack_bytes_;
  Kernel kernel_{.task = counter("task", 1)};
  Exprs open_counters_;
  bool in_vector_ = false;
};

}  // namespace flambeau
