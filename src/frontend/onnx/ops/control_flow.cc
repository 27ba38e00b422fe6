// Branches and loops.
#include "frontend/aten/support/iteration.h"
#include "frontend/onnx/ops/families.h"
#include "graph/calls.h"
#include "passes/passes.h"

namespace flambeau::onnx {
namespace {

/// The results of a graph that the VM may or may not run.
Tensors only_tensors(const Bindings& results) {
  return mapped(results, [](const Binding& each) {
    if (!std::holds_alternative<Tensor>(each.value)) {
      refuse({"tensors out of a branch or a loop",
              "a sequence or an optional whose length depends on data"});
    }
    return each.tensor();
  });
}

Tensor flag_of(Builder& b, const Tensor& x) {
  return cast(DType::I64, cast(DType::Bool, aten::view_as(b, x, {})));
}

Outputs branch(Operation& op) {
  op.ignore("then_branch", "else_branch");
  const Expr flag = op.b.item(flag_of(op.b, op.tensor(0)));
  const auto taken = [&] {
    return op.run(op.fixed(flag) != 0 ? "then_branch" : "else_branch", op.b, {});
  };
  if (flag.as_int()) return taken();
  const std::vector<Function> sides =
      mapped(std::array{"then_branch", "else_branch"}, [&](const char* name) {
        Builder side(&op.b);
        return side.finish(only_tensors(op.run(name, side, {})));
      });
  // A rank is fixed, so if the sides differ in one, so must the condition be.
  if (!std::ranges::equal(sides[0].results, sides[1].results, {}, &Value::rank, &Value::rank)) {
    return taken();
  }
  return tensors_of(aten::emit_branch(op.b, ne(flag, 0), sides));
}

/// ONNX's Loop. Its body takes the step, the condition and the carried values. It gives the next
/// condition, the next carried values, and then the values to collect.
class LoopImporter {
 public:
  explicit LoopImporter(Operation& op)
      : op_(op),
        limit_(op.has(0) ? max(op.number(0), 0) : Interval::kMax),
        start_{{op.has(1) ? aten::view_as(op.b, op.tensor(1), {}) : full({}, true)}} {
    for (int64_t i = 2; i < op.input_count(); ++i) start_.push_back(op.input(i));
  }

  Outputs results() {
    const auto is_tensor = [](const Binding& each) {
      return std::holds_alternative<Tensor>(each.value);
    };
    if (!std::ranges::all_of(start_, is_tensor)) {
      return unrolled("a sequence whose length depends on data");
    }
    Tensors start = only_tensors(start_);
    // A trial of the body shows whether the loop can end early, which values it only passes on, and
    // whether its shapes change.
    Builder trial(&op_.b);
    const Tensors given = with(parameters(trial, start), 0, full({}, true));
    const Tensors next = step(trial, symbol("step"), given);
    for (int64_t i = 1; i < std::ssize(start); ++i) {
      if (Value::behind(next[i]) == Value::behind(given[i])) passed_on_.push_back(i);
    }
    const bool ends_early = op_.has(1) && !(holds(op_.b, start[0]) && holds(trial, next[0]));
    for (size_t i = 1; i < start.size(); ++i) {
      const auto differs = [](const Expr& a, const Expr& b) { return !refuted(eq(a, b)); };
      if (!std::ranges::equal(start[i].shape(), next[i].shape(), differs) ||
          (start[i].shape() != next[i].shape() && limit_.as_int() && !ends_early &&
           proved(limit_ <= kMostUnrolled))) {
        return unrolled("a carried value whose shape changes");
      }
    }
    require(ends_early || op_.has(0), "the loop never ends");
    const bool collects = next.size() > start.size();
    start = changing(start);
    if (ends_early && !collects) return part(with_passed_on(part(while_loop(start), 1)), 1);
    const Expr count =
        ends_early ? op_.b.item(while_loop(start, /*only_counts=*/true)[1], {0, Interval::kMax})
                   : limit_;
    const Tensors last =
        aten::scan_loop(op_.b, count, part(start, 1),
                        [&](Builder& body, const Expr& number, const Tensors& carried) {
                          return part(step(body, number, joined({given[0]}, carried)), 1);
                        });
    return part(with_passed_on(joined({given[0]}, last)), 1);
  }

 private:
  static constexpr int64_t kMostUnrolled = 1024;

  // Exporters carry even the weights through a loop. The body reads such values from outside
  // instead, where they are seen to be constants.

  Tensors changing(const Tensors& all) const {
    return picked(all, aten::other_axes(passed_on_, std::ssize(all)));
  }
  Tensors with_passed_on(Tensors state) const {
    for (const int64_t i : passed_on_) state = inserted(state, i, start_[i].tensor());
    return state;
  }

  static Tensors parameters(Builder& body, const Tensors& like) {
    return mapped(
        like, [&](const Tensor& x) -> Tensor { return body.parameter({x.dtype(), x.shape()}); });
  }
  static bool holds(const Builder& b, const Tensor& condition) {
    Builder aside(&b);
    return aside.item(flag_of(aside, condition)).is(1);
  }

  Bindings step(Builder& b, const Expr& number, const Bindings& state) {
    Bindings next = op_.run("body", b, joined({{full({}, cast(DType::I64, number))}}, state));
    require(next.size() >= state.size(), "the body gives too few results");
    return next;
  }
  Tensors step(Builder& b, const Expr& number, const Tensors& state) {
    return changing(only_tensors(step(b, number, Outputs(with_passed_on(state)).items)));
  }

  /// Gives the last condition, the number of steps, and the carried values. If it `only_counts`, it
  /// updates only the values that the condition depends on.
  Tensors while_loop(const Tensors& state, bool only_counts = false) {
    const Loop loop{.step = symbol("step"), .count = limit_, .conditional = true};
    const Tensors start =
        joined({flag_of(op_.b, state[0]), full({}, cast(DType::I64, 0))}, part(state, 1));
    Builder body(&op_.b);
    const Tensors given = parameters(body, start);
    const Tensors made = step(body, loop.step, joined({full({}, true)}, part(given, 2)));
    Tensors next{flag_of(body, made[0]), full({}, cast(DType::I64, loop.step + 1))};
    for (size_t i = 1; i < state.size(); ++i) {
      next.push_back(aten::with_shape(body, made[i], state[i].shape()));
    }
    Function region = body.finish(next);
    if (only_counts) keep_only_condition(region);
    return tensors_of(op_.b.emit_all(loop, start, {region}));
  }

  static void keep_only_condition(Function& region) {
    if (std::ranges::any_of(region.nodes, draws_numbers)) {
      refuse({"a loop that collects values and may end early to draw no random numbers",
              "one that does"});
    }
    const Values all =
        std::exchange(region.results, joined(part(region.results, 0, 2), part(region.params, 2)));
    for (bool has_grown = true; std::exchange(has_grown, false);) {
      const ByValue<int> uses = count_uses({{}, eliminate_dead_code(region).nodes, {}});
      for (size_t i = 2; i < all.size(); ++i) {
        const bool is_read = uses.contains(region.params[i]) ||
                             contains(without(region.results, i), region.params[i]);
        if (is_read && region.results[i] != all[i]) region.results[i] = all[i], has_grown = true;
      }
    }
  }

  /// Imports the body once for each step, which needs their number to be known.
  Outputs unrolled(const char* why) {
    Bindings state = start_;
    std::vector<Tensors> collected(
        std::max(op_.output_count() + 1 - std::ssize(state), int64_t{0}));
    for (int64_t k = 0;; ++k) {
      const Expr goes_on =
          k < limit_ && (op_.has(1) ? ne(op_.b.item(flag_of(op_.b, state[0].tensor())), 0) : true);
      if (k > kMostUnrolled || !follows_from_sizes(goes_on)) {
        refuse({cat("a loop of a fixed number of steps, at most ", kMostUnrolled),
                cat("another, with ", why)});
      }
      if (op_.fixed(goes_on) == 0) break;
      const Bindings next = step(op_.b, k, state);
      for (size_t i = 0; i < collected.size(); ++i) {
        collected[i].push_back(next.at(state.size() + i).tensor());
      }
      state = part(next, 0, std::ssize(state));
    }
    for (const Tensors& rows : collected) {
      if (rows.empty()) refuse({"a loop of at least one step", cat("one of none, with ", why)});
      state.push_back({aten::stack(op_.b, rows, 0)});
    }
    return part(state, 1);
  }

  Operation& op_;
  Expr limit_;
  Bindings start_;  ///< The condition, and then the carried values.
  Ints passed_on_;  ///< The positions there of the values that no step changes.
};

Outputs scan(Operation& op) {
  const int64_t scanned = op.integer("num_scan_inputs"), carried = op.input_count() - scanned;
  require(scanned > 0 && carried >= 0, "num_scan_inputs is ", scanned);
  // Moves a sequence's axis to the front, or back from there.
  const auto arranged = [&](const Tensor& x, const std::string& side, int64_t k) {
    const auto setting = [&](const char* name) {
      const Ints all = op.integers(cat("scan_", side, name));
      return all.empty() ? 0 : all.at(k);
    };
    const int64_t axis = checked_axis(setting("_axes"), x.rank());
    const Ints reversed = setting("_directions") != 0 ? Ints{0} : Ints();
    return side == "input" ? flip(move_axis(x, axis, 0), reversed)
                           : move_axis(flip(x, reversed), 0, axis);
  };
  op.ignore("scan_output_axes", "scan_output_directions");
  const Tensors inputs = mapped(sequence(0, scanned), [&](int64_t k) {
    return arranged(op.tensor(carried + k), "input", k);
  });
  const Expr& count = inputs[0].size(0);
  for (const Tensor& x : inputs) aten::with_shape(op.b, x, with(x.shape(), 0, count));
  Tensors results = aten::scan_loop(
      op.b, count, mapped(sequence(0, carried), [&](int64_t k) { return op.tensor(k); }),
      [&](Builder& body, const Expr& step, const Tensors& state) {
        const Tensors rows =
            mapped(inputs, [&](const Tensor& x) -> Tensor { return body.emit(pick(x, 0, step)); });
        return only_tensors(op.run("body", body, Outputs(joined(state, rows)).items));
      });
  for (int64_t i = carried; i < std::ssize(results); ++i) {
    results[i] = arranged(results[i], "output", i - carried);
  }
  return results;
}

}  // namespace

Converters control_flow() {
  return {
      {"If", branch},
      {"Loop", [](Operation& op) { return op.ignore("body"), LoopImporter(op).results(); }},
      {"Scan", scan, 9},
  };
}

}  // namespace flambeau::onnx
