#include "codegen/vm/signature.h"

#include "expr/polynomial.h"
#include "expr/traverse.h"

namespace flambeau {
namespace {

/// One axis of one input.
struct Axis {
  std::string input;
  int64_t number;
  Expr expected;
  Expr actual;  ///< A symbol for the register that the runtime fills.
};

class Solver {
 public:
  explicit Solver(Assembler& code) : code_(code) {}

  /// Binds the symbol of an axis whose size is `factor * symbol + rest`, if all else is known.
  bool solve(const Axis& axis) {
    Exprs unknown = free_variables(axis.expected);
    std::erase_if(unknown, [&](const Expr& s) { return code_.is_bound(s); });
    if (unknown.empty()) {
      check_equal(axis);
      return true;
    }
    const Expr& s = unknown[0];
    const std::optional<Expr> factor = stride_along(axis.expected, s);
    if (unknown.size() > 1 || !factor) return false;
    const Expr rest = substitute(axis.expected, {{s, 0}});
    const Expr value = (axis.actual - rest) / *factor;
    check(axis, eq(value * *factor + rest, axis.actual), cat("a size of the form ", axis.expected),
          {});
    const auto [lo, hi] = s->range;
    const auto size_at = [&](int64_t bound) { return *factor * bound + rest; };
    if (hi != Interval::kMax && lo != Interval::kMin) {
      check(axis, lo <= value && value <= hi, "a size between {} and {}",
            {size_at(lo), size_at(hi)});
    } else if (lo != Interval::kMin) {
      check(axis, lo <= value, "a size of at least {}", {size_at(lo)});
    } else if (hi != Interval::kMax) {
      check(axis, value <= hi, "a size of at most {}", {size_at(hi)});
    }
    code_.bind(s, code_.evaluate(value));
    sources_.emplace(s, cat("axis ", axis.number, " of '", axis.input, "'"));
    return true;
  }

 private:
  void check_equal(const Axis& axis) {
    const Exprs symbols = free_variables(axis.expected);
    const std::string reason =
        join(symbols, " and ", [&](const Expr& s) { return sources_.at(s); });
    check(axis, eq(axis.actual, axis.expected),
          symbols.empty() ? "size {}" : cat("size {}, to match ", reason), {axis.expected});
  }

  void check(const Axis& axis, const Expr& holds, const std::string& wanted, const Exprs& shown) {
    const std::string demand =
        cat("input '", axis.input, "': expected axis ", axis.number, " to have ", wanted);
    code_.check({holds, demand, joined(shown, {axis.actual}), "{}"}, stored::Subject::Signature);
  }

  Assembler& code_;
  std::unordered_map<Expr, std::string> sources_;
};

Expr filled_by_runtime(Assembler& code, std::vector<int>& registers, Interval range) {
  Expr actual = symbol("actual", range);
  code.bind(actual, registers.emplace_back(code.new_register()));
  return actual;
}

void check_strides(Assembler& code, const BoundInput& input, stored::PortT& port) {
  for (size_t axis = 0; axis < input.parameter.strides.size(); ++axis) {
    const Expr& expected = input.parameter.strides[axis];
    const Expr actual = filled_by_runtime(code, port.strides, {});
    const Assert assertion{
        eq(actual, expected) || input.value.shape()[axis] <= 1,
        cat("input '", port.name, "': expected axis ", axis, " to have stride {}"),
        {expected, actual},
        "{}"};
    code.check(
        assertion, stored::Subject::Sizes,
        "; the result depends on its memory layout, which must be that of the export's example");
  }
}

}  // namespace

std::unique_ptr<stored::PortT> make_port(const std::string& name, const Value& value, int slot,
                                         std::vector<int> size_registers) {
  auto port = std::make_unique<stored::PortT>();
  port->name = name;
  port->dtype = static_cast<uint8_t>(value.dtype());
  port->shape = cat("[", join(value.shape()), "]");
  for (const Expr& size : value.shape()) {
    port->bounds.insert(port->bounds.end(), {std::max<int64_t>(size->range.lo, 0), size->range.hi});
  }
  port->slot = slot;
  port->sizes = std::move(size_registers);
  return port;
}

std::vector<std::unique_ptr<stored::SymbolT>> describe_symbols(const Values& inputs) {
  return mapped(mentioned_symbols({Fused(), inputs}), [](const Expr& size) {
    auto entry = std::make_unique<stored::SymbolT>();
    entry->name = cat(size);
    entry->least = size->range.lo;
    entry->most = size->range.hi;
    return entry;
  });
}

std::vector<std::unique_ptr<stored::PortT>> bind_inputs(Assembler& code,
                                                        const std::vector<BoundInput>& inputs) {
  std::vector<std::unique_ptr<stored::PortT>> ports;
  std::vector<Axis> unsolved;
  for (const auto& [parameter, value, slot] : inputs) {
    stored::PortT& port = *ports.emplace_back(make_port(parameter.name, value, slot, {}));
    port.written = parameter.written;
    port.object = parameter.object;
    port.order = parameter.order;
    port.example = parameter.example;
    if (port.example.empty()) {
      port.example = mapped(value.shape(), [](const Expr& size) { return guess(size); });
    }
    for (int64_t axis = 0; axis < value.rank(); ++axis) {
      unsolved.push_back({parameter.name, axis, value.size(axis),
                          filled_by_runtime(code, port.sizes, {0, Interval::kMax})});
    }
  }
  for (Solver solver(code); !unsolved.empty();) {
    if (std::erase_if(unsolved, [&](const Axis& axis) { return solver.solve(axis); }) == 0) {
      throw UnsupportedError(cat("input '", unsolved[0].input,
                                 "': cannot find the symbols of the size ", unsolved[0].expected,
                                 " from the sizes of the inputs"));
    }
  }
  for (size_t i = 0; i < inputs.size(); ++i) check_strides(code, inputs[i], *ports[i]);
  return ports;
}

}  // namespace flambeau
