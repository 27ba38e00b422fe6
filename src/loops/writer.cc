#include "loops/writer.h"

#include <bit>
#include <utility>

#include "expr/traverse.h"

namespace flambeau {

Index Writer::tasks(const Shape& extents, const Expr& work) {
  const Expr count = element_count(extents);
  kernel_.task = counter("task", count);
  kernel_.work = work;
  open_counters_.push_back(kernel_.task);
  return unflatten(count.is(1) ? 0 : kernel_.task, extents);
}

Expr Writer::threads(int64_t count) {
  return open_counters_.emplace_back(kernel_.thread = counter("thread", count));
}

Array Writer::shared(const std::string& name, DType type, int64_t count) {
  return {kernel_.shared.emplace_back(Allocate{buffer(name, type), count}).memory};
}

Expr Writer::shuffle(const Expr& value, int64_t mask) {
  Expr named = variable("other", value.type());
  kernel_.body.push_back({Shuffle{named, value, mask}});
  return named;
}

Block Writer::nested(const Body& body) {
  Block outer = std::exchange(kernel_.body, {});
  if (body) body();
  return std::exchange(kernel_.body, std::move(outer));
}

void Writer::open(const Expr& counter, int64_t lanes, const LoopBody& body) {
  if (proved(counter.extent() <= 0)) return;
  if (counter.extent().is(1)) return body(0);
  const bool was_in_vector = std::exchange(in_vector_, in_vector_ || lanes != 0);
  open_counters_.push_back(counter);
  Block block = nested([&] { body(counter); });
  open_counters_.pop_back();
  in_vector_ = was_in_vector;
  kernel_.body.push_back({For{counter, lanes, std::move(block)}});
}

void Writer::loop(const std::string& name, const Expr& extent, const LoopBody& body) {
  open(counter(name, extent), 0, body);
}

void Writer::loops(const Shape& extents, const NestBody& body) {
  if (extents.empty()) return body({});
  loop("i", extents[0], [&](const Expr& i) {
    loops(part(extents, 1), [&](const Index& rest) { body(joined({i}, rest)); });
  });
}

void Writer::unrolled_loop(const Expr& extent, int64_t steps,
                           const std::function<void(const Expr&, int64_t)>& body) {
  loop("k", extent / steps, [&](const Expr& k) { body(k * steps, steps); });
  loop("k", extent % steps, [&](const Expr& k) { body(extent / steps * steps + k, 1); });
}

void Writer::vector(const Expr& extent, int64_t lanes, const LoopBody& body) {
  // A vector that may be wider than a register is rounded up to a power of two, since LLVM would
  // otherwise scalarise it.
  constexpr int64_t kNarrowestRegister = 8;
  const int64_t count = extent.as_int().value_or(lanes);
  const auto rounded = static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max<int64_t>(count, 1)));
  open(counter("lane", min(extent, lanes)), count > kNarrowestRegister ? rounded : count, body);
}

void Writer::vector_loop(const Expr& extent, int64_t lanes, const LoopBody& body) {
  loop("v", extent / lanes, [&](const Expr& v) {
    vector(lanes, lanes, [&](const Expr& lane) { body(v * lanes + lane); });
  });
  vector(extent % lanes, lanes, [&](const Expr& lane) { body(extent / lanes * lanes + lane); });
}

void Writer::branch(const Expr& condition, const Body& then, const Body& otherwise) {
  if (condition.kind() == Kind::Const) {
    if (const Body& taken = proved(condition) ? then : otherwise) taken();
    return;
  }
  If node{condition, nested(then), nested(otherwise)};
  kernel_.body.push_back({std::move(node)});
}

Expr Writer::let(const std::string& name, const Expr& value) {
  if (is_complex(value.type())) {
    const Expr re = let(name, real(value));
    return complex(re, let(name, imag(value)));
  }
  // A counter is bound to a symbol too, since a kernel that is passed to `run` may use symbols but
  // no outer counters.
  if (value.args().empty()) return value;
  Expr named =
      value.type() == DType::Index ? symbol(name, value->range) : variable(name, value.type());
  kernel_.body.push_back({Let{named, value}});
  return named;
}

Array Writer::allocate(const std::string& name, DType type, const Expr& count) {
  const auto fixed = count.as_int();
  if (!fixed || *fixed * size_of(type) > largest_stack_bytes_) return scratch(name, type, count);
  const Expr memory = buffer(name, type);
  kernel_.body.push_back({Allocate{memory, std::max<int64_t>(*fixed, 1)}});
  return {memory};
}

Array Writer::scratch(const std::string& name, DType type, const Expr& count) {
  return {kernel_.scratch.emplace_back(Scratch{buffer(name, type), count}).memory};
}

Expr Writer::cell(const std::string& name, const Expr& initial) {
  Expr element = allocate(name, initial.type(), 1)[0];
  store(element, initial);
  return element;
}

void Writer::store(const Expr& element, const Expr& value) {
  kernel_.body.push_back({Store{element, value}});
}

void Writer::prefetch(const Expr& element, const Expr& ahead) {
  if (element.kind() != Kind::Load) return;
  kernel_.body.push_back({Prefetch{Array{element.arg(0)}[element.arg(1) + ahead]}});
}

bool Writer::can_evaluate(const Expr& e) const {
  return std::ranges::all_of(free_variables(e), [&](const Expr& v) {
    return !v.is_counter() || contains(open_counters_, v);
  });
}

Kernel Writer::finish(std::string name, Exprs buffers) {
  kernel_.name = std::move(name);
  kernel_.buffers = std::move(buffers);
  kernel_.scalars = verify(kernel_);
  return std::move(kernel_);
}

}  // namespace flambeau
