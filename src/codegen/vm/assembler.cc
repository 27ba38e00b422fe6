#include "codegen/vm/assembler.h"

#include "base/error.h"
#include "expr/traverse.h"
#include "loops/writer.h"

namespace flambeau {

using stored::Opcode;

int KernelSet::find_or_add(const std::string& key, const Exprs& symbols,
                           const std::function<std::pair<Kernel, KernelCost>()>& make) {
  const auto [entry, is_new] = positions_.try_emplace(key, kernels_.size());
  if (is_new) {
    auto [kernel, cost] = make();
    kernels_.emplace_back(std::move(kernel)).name += cat("_", entry->second);
    keys_.push_back(key);
    costs_.push_back(cost);
    symbols_.push_back(symbols);
  }
  return entry->second;
}

int Assembler::new_register(int64_t initial) {
  function_.registers.push_back(initial);
  return static_cast<int>(function_.registers.size()) - 1;
}

int Assembler::evaluate(const Expr& e) {
  if (const auto found = known_.find(e); found != known_.end()) return found->second;
  const int r = compute(e);
  bind(e, r);
  return r;
}

std::vector<int> Assembler::evaluate(const Exprs& list) {
  return mapped(list, [&](const Expr& e) { return evaluate(e); });
}

int Assembler::binary(Opcode opcode, int x, int y) {
  const int r = new_register();
  emit(opcode, r, x, y);
  return r;
}

int Assembler::compute(const Expr& e) {
  if (e.kind() == Kind::Const) return new_register(e->value);
  require(e.kind() != Kind::Var, "the symbol ", e, " is not determined by any input");
  const auto is_plain = [](const Expr& x) {
    return x.type() == DType::Index || x.type() == DType::Bool;
  };
  if (!is_plain(e) || !std::ranges::all_of(e.args(), is_plain)) return compute_by_kernel(e);
  const auto fold = [&](Opcode opcode) {
    const std::vector<int> args = evaluate(e.args());
    return std::accumulate(args.begin() + 1, args.end(), args[0],
                           [&](int x, int y) { return binary(opcode, x, y); });
  };
  const bool logical = e.type() == DType::Bool;
  switch (e.kind()) {
    case Kind::Add: return fold(Opcode::Add);
    case Kind::Mul: return fold(Opcode::Multiply);
    case Kind::Div: return fold(Opcode::Divide);
    case Kind::Mod: return fold(Opcode::Remainder);
    case Kind::Min: return fold(Opcode::Minimum);
    case Kind::Max: return fold(Opcode::Maximum);
    case Kind::Lt: return fold(Opcode::Less);
    case Kind::Eq: return fold(Opcode::Equal);
    case Kind::Le: return evaluate(!(e.arg(1) < e.arg(0)));
    case Kind::And: return logical ? fold(Opcode::Minimum) : compute_by_kernel(e);
    case Kind::Or: return logical ? fold(Opcode::Maximum) : compute_by_kernel(e);
    case Kind::Not:
      return logical ? binary(Opcode::Equal, evaluate(e.arg(0)), evaluate(0))
                     : compute_by_kernel(e);
    case Kind::Cast: return evaluate(logical ? ne(e.arg(0), 0) : e.arg(0));
    case Kind::Select: {
      const int r = new_register();
      const auto take = [&](size_t side) {
        return [&, side] { emit(Opcode::Move, r, evaluate(e.arg(side))); };
      };
      emit_branch(e.arg(0), take(1), take(2));
      return r;
    }
    default: return compute_by_kernel(e);
  }
}

/// The VM has only integer arithmetic. For anything else, such as a guard on floats, it launches
/// a kernel that stores one number.
int Assembler::compute_by_kernel(const Expr& e) {
  const Expr value = cast(is_float(e.type()) ? DType::F64 : DType::I64, e);
  const int kernel = kernels_.find_or_add(cat("scalar ", kernels_.all().size()), {}, [&] {
    Writer w;
    const Array out{buffer("out", value.type())};
    w.store(out[0], value);
    return std::pair(w.finish("scalar", {out.memory}), KernelCost());
  });
  const int slot = new_slot(), r = new_register();
  emit(Opcode::Reserve, slot, evaluate(sizeof(int64_t)));
  launch(kernel, {}, {slot}, {}, "");
  emit(Opcode::Read, r, slot);
  return r;
}

void Assembler::emit(Opcode opcode, int a, int b, int c) {
  function_.code.emplace_back(opcode, a, b, c);
}

void Assembler::check(const Assert& assertion, stored::Subject subject, const std::string& detail) {
  if (proved(assertion.condition)) return;
  auto entry = std::make_unique<stored::MessageT>();
  entry->text = assertion.text() + detail;
  entry->demand = fill_in(assertion.message, assertion.shown);
  entry->subject = subject;
  entry->registers = evaluate(assertion.shown);
  emit(Opcode::Check, evaluate(assertion.condition), static_cast<int>(function_.messages.size()));
  function_.messages.push_back(std::move(entry));
}

void Assembler::launch(int kernel, const std::vector<int>& operands,
                       const std::vector<int>& results, const Exprs& symbols,
                       const std::string& origin) {
  const Kernel& code = kernels_.all()[kernel];
  const KernelCost& cost = kernels_.cost_of(kernel);
  auto entry = std::make_unique<stored::LaunchT>();
  // `code` and `cost` are read first, since evaluating may add kernels.
  entry->threads = static_cast<int>(code.threads());
  entry->multiplies = static_cast<uint8_t>(cost.multiplies);
  const Exprs needed = joined(
      {code.task.extent(), code.work, scratch_offsets(code).back(), cost.operations, cost.bytes},
      code.scalars);
  const std::vector<int> registers = evaluate(mapped(
      needed, [&](const Expr& e) { return substitute(e, kernels_.symbols_of(kernel), symbols); }));
  entry->kernel = kernel;
  entry->slots = joined(operands, results);
  entry->results = static_cast<int>(results.size());
  entry->tasks = registers[0];
  entry->work = registers[1];
  entry->scratch_bytes = registers[2];
  entry->operations = registers[3];
  entry->bytes = registers[4];
  entry->scalars = part(registers, 5);
  entry->origin = origin;
  emit(Opcode::Launch, static_cast<int>(function_.launches.size()));
  function_.launches.push_back(std::move(entry));
}

std::function<void()> Assembler::jump_unless(int condition) {
  const int jump = position();
  emit(Opcode::JumpUnless);
  return [this, jump, condition] {
    function_.code[jump] = {Opcode::JumpUnless, condition, position(), 0};
  };
}

void Assembler::scoped(const std::function<void()>& body) {
  const size_t before = history_.size();
  body();
  for (; history_.size() > before; history_.pop_back()) {
    const auto& [e, earlier] = history_.back();
    known_.erase(e);
    if (earlier != kUnknown) known_.emplace(e, earlier);
  }
}

void Assembler::emit_branch(const Expr& condition, const std::function<void()>& then,
                            const std::function<void()>& otherwise) {
  const auto land_on_otherwise = jump_unless(evaluate(condition));
  scoped(then);
  const auto land_after = jump_unless(evaluate(0));
  land_on_otherwise();
  scoped(otherwise);
  land_after();
}

void Assembler::emit_loop(const std::function<int()>& condition,
                          const std::function<void()>& body) {
  const int top = position();
  scoped([&] {
    const auto land_after = jump_unless(condition());
    body();
    emit(Opcode::JumpUnless, evaluate(0), top);
    land_after();
  });
}

}  // namespace flambeau
