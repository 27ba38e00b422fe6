// Hash-consing of nodes, and the facts that each one caches.
#include <atomic>
#include <bit>
#include <mutex>
#include <unordered_map>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/limits.h"
#include "expr/expr.h"

namespace flambeau {
namespace {

Interval quotient_range(Interval x, Interval n) {
  if (n.lo < 0) return {};
  const int64_t least = std::max<int64_t>(n.lo, 1), most = std::max<int64_t>(n.hi, 1);
  Interval q{floor_div(x.lo, x.lo < 0 ? least : most), floor_div(x.hi, x.hi < 0 ? most : least)};
  if (x.lo == Interval::kMin) q.lo = Interval::kMin;
  if (x.hi == Interval::kMax) q.hi = Interval::kMax;
  return n.lo > 0 ? q : Interval{std::min<int64_t>(q.lo, 0), std::max<int64_t>(q.hi, 0)};
}

Interval below(Interval extent) {
  return {0, extent.hi == Interval::kMax ? extent.hi : std::max<int64_t>(extent.hi, 1) - 1};
}

Interval derive_range(const ExprNode& node) {
  if (is_float(node.type) || is_complex(node.type)) return {};
  if (node.kind == Kind::Const && node.type != DType::U64) return {node.value, node.value};
  if (node.type != DType::Index) return {lowest_integer(node.type), highest_integer(node.type)};
  const auto of = [&](size_t i) { return node.args[i]->range; };
  switch (node.kind) {
    case Kind::Var: return node.args.empty() ? node.range : below(of(0));
    case Kind::Cast: return of(0);
    case Kind::Add:
    case Kind::Mul: {
      Interval total = of(0);
      for (size_t i = 1; i < node.args.size(); ++i) {
        total = node.kind == Kind::Add ? total + of(i) : total * of(i);
      }
      return total;
    }
    case Kind::Div: return quotient_range(of(0), of(1));
    case Kind::Mod: return of(1).lo >= 0 ? below(of(1)) : Interval{};
    case Kind::Min: return {std::min(of(0).lo, of(1).lo), std::min(of(0).hi, of(1).hi)};
    case Kind::Max: return {std::max(of(0).lo, of(1).lo), std::max(of(0).hi, of(1).hi)};
    case Kind::Select:
    case Kind::Guard: return {std::min(of(1).lo, of(2).lo), std::max(of(1).hi, of(2).hi)};
    default: return {};
  }
}

void derive_facts(ExprNode& node) {
  const auto mix = [&](size_t part) {
    node.hash = (std::rotl(node.hash, 23) ^ part) * 0x9E3779B97F4A7C15;
  };
  const bool named = node.kind == Kind::Var || node.kind == Kind::Buffer;
  node.hash = static_cast<size_t>(node.kind) << 8 | static_cast<size_t>(node.type);
  node.mentions = named ? uint64_t{1} << floor_mod(node.value, 64) : 0;
  node.newest = named ? node.value : 0;
  node.depth = 0;
  node.range = derive_range(node);
  mix(node.value);
  for (const Expr& arg : node.args) {
    mix(arg->hash);
    node.mentions |= arg->mentions;
    node.newest = std::max(node.newest, arg->newest);
    node.depth = std::max(node.depth, arg->depth + 1);
  }
  kExprDepth.check(node.depth);
}

/// Every live node, by hash.
class NodeTable {
 public:
  static NodeTable& instance() {
    static auto* table = new NodeTable;  // Never freed: static expressions may outlive it.
    return *table;
  }

  std::shared_ptr<const ExprNode> intern(ExprNode&& wanted) {
    const std::scoped_lock lock(mutex_);
    for (auto [entry, end] = nodes_.equal_range(wanted.hash); entry != end; ++entry) {
      const ExprNode& node = *entry->second.node;
      if (node.kind == wanted.kind && node.type == wanted.type && node.value == wanted.value &&
          node.args == wanted.args && node.name == wanted.name) {
        if (auto alive = entry->second.owner.lock()) return alive;
      }
    }
    std::shared_ptr<const ExprNode> made(new ExprNode(std::move(wanted)),
                                         [this](const ExprNode* node) { release(node); });
    nodes_.emplace(made->hash, Entry{made.get(), made});
    return made;
  }

 private:
  struct Entry {
    const ExprNode* node;
    std::weak_ptr<const ExprNode> owner;
  };

  void release(const ExprNode* node) {
    {
      const std::scoped_lock lock(mutex_);
      auto entry = nodes_.equal_range(node->hash).first;
      while (entry->second.node != node) ++entry;
      nodes_.erase(entry);
    }
    delete node;  // Outside the lock, since this releases the arguments.
  }

  std::mutex mutex_;
  std::unordered_multimap<size_t, Entry> nodes_;
};

/// Placeholder ids start here, so that they sort after every id that `fresh` gives.
constexpr int64_t kFirstCoordinate = int64_t{1} << 60, kFirstOperand = 2 * kFirstCoordinate + 32;

Expr fresh(ExprNode node) {
  static std::atomic<int64_t> count;
  node.value = ++count;
  return Expr(std::move(node));
}

}  // namespace

Expr::Expr(ExprNode contents) {
  derive_facts(contents);
  node_ = NodeTable::instance().intern(std::move(contents));
}

Expr Expr::literal(bool value) {
  return Expr(ExprNode{.type = DType::Bool, .value = value ? 1 : 0});
}
Expr Expr::literal(int64_t value) { return Expr(ExprNode{.value = value}); }
Expr Expr::literal(double value) {
  return Expr(ExprNode{.type = DType::F64, .value = std::bit_cast<int64_t>(value)});
}

std::optional<int64_t> Expr::as_int() const {
  if (kind() != Kind::Const || is_float(type())) return std::nullopt;
  return node_->value;
}

std::optional<double> Expr::as_real() const {
  if (kind() != Kind::Const) return std::nullopt;
  return is_float(type()) ? std::bit_cast<double>(node_->value) : static_cast<double>(node_->value);
}

bool ExprOrder::operator()(const Expr& a, const Expr& b) const {
  if (a == b) return false;
  const auto key = [](const Expr& e) {
    return std::tie(e->newest, e->kind, e->type, e->value, e->name);
  };
  if (key(a) != key(b)) return key(a) < key(b);
  return std::ranges::lexicographical_compare(a.args(), b.args(), *this);
}

Expr symbol(std::string name, Interval range, std::optional<int64_t> hint, std::string label) {
  return fresh({.kind = Kind::Var,
                .name = std::move(name),
                .range = range,
                .hint = hint,
                .label = std::move(label)});
}

Expr variable(std::string name, DType type) {
  return fresh({.kind = Kind::Var, .type = type, .name = std::move(name)});
}

Expr counter(std::string name, const Expr& extent) {
  require(extent.type() == DType::Index, "an extent must be an index, not ", extent.type());
  return fresh({.kind = Kind::Var, .args = {extent}, .name = std::move(name)});
}

Expr buffer(std::string name, DType type, Exprs shape) {
  kAxes.check(shape.size());
  return fresh(
      {.kind = Kind::Buffer, .type = type, .args = std::move(shape), .name = std::move(name)});
}

Expr coordinate(int64_t axis, const Expr& extent) {
  kAxes.check(axis + 1);
  return Expr(ExprNode{.kind = Kind::Var,
                       .args = {extent},
                       .value = kFirstCoordinate + axis,
                       .name = "i" + std::to_string(axis)});
}

Expr operand(int64_t position, DType type) {
  return Expr(ExprNode{.kind = Kind::Buffer,
                       .type = type,
                       .value = kFirstOperand + position,
                       .name = "a" + std::to_string(position)});
}

std::optional<int64_t> placeholder_position(const Expr& e) {
  if ((e.kind() != Kind::Var && e.kind() != Kind::Buffer) || e->value < kFirstCoordinate) {
    return std::nullopt;
  }
  return e->value - (e.kind() == Kind::Var ? kFirstCoordinate : kFirstOperand);
}

}  // namespace flambeau
