#include "frontend/pt2/guards.h"

#include "expr/polynomial.h"
#include "expr/traverse.h"
#include "frontend/pt2/python.h"

namespace flambeau {
namespace {

int64_t leaf_count(const pt2::Tree& tree) {
  int64_t count = tree.kind == pt2::Tree::Kind::Leaf ? 1 : 0;
  for (const pt2::Tree& child : tree.children) count += leaf_count(child);
  return count;
}

/// A subtree of the inputs' pytree, and the flat position of its first leaf.
struct Subtree {
  const pt2::Tree* tree;
  int64_t first = 0;

  std::optional<Subtree> child(int64_t position) const {
    if (position < 0 || position >= std::ssize(tree->children)) return std::nullopt;
    Subtree inner{&tree->children[position], first};
    for (int64_t i = 0; i < position; ++i) inner.first += leaf_count(tree->children[i]);
    return inner;
  }
};

/// PyTorch guards a sum against overflow with `a <= INT64_MAX - b`, which could itself overflow
/// when it is simplified. A bound of 2^62 is stricter, and is still beyond any real size.
std::string with_room(std::string guard) {
  const std::string bound = cat("<= ", Interval::kMax, " + ");
  if (const size_t at = guard.find(bound); at != std::string::npos) {
    guard.replace(at, bound.size(), cat("<= ", int64_t{1} << 62, " + "));
  }
  return guard;
}

/// Reads references such as `L['x'][0].size()[1]`.
class GuardReader {
 public:
  GuardReader(const pt2::Program& program, const std::vector<UserInput>& inputs,
              const SymbolTable& symbols)
      : program_(program), inputs_(inputs), symbols_(symbols) {}

  void assert_guard(Builder& b, const std::string& guard) {
    labels_.clear();
    shown_.clear();
    // A guard that Flambeau added ends with a Python comment, which is its error message.
    const size_t comment = guard.rfind("  # ");
    const Expr holds = pt2::parse_python(
        with_room(guard.substr(0, comment)), [&](const std::string& name, Lexer& lexer) {
          if (name != "L") lexer.fail(cat("unknown name ", name));
          const UserInput& input = read_input(lexer);
          return input.meta == nullptr ? read_number(input, lexer) : read_property(input, lexer);
        });
    b.assume(without_bases(cast(DType::Bool, holds)),
             comment != std::string::npos
                 ? guard.substr(comment + 4)
                 : cat("expected `", guard, "`, a condition of the export"),
             shown_, join(labels_, " and "));
  }

 private:
  std::optional<Subtree> argument(const std::string& name) const {
    const Subtree all{&program_.inputs};
    const std::optional<Subtree> positional = all.child(0), keywords = all.child(1);
    if (!positional || !keywords) return std::nullopt;
    if (const auto found = keywords->child(position_of(keywords->tree->keys, quote(name)))) {
      return found;
    }
    return contains(program_.argument_names, name)
               ? positional->child(position_of(program_.argument_names, name))
               : std::nullopt;
  }

  /// The text between brackets, as JSON.
  static std::string read_key(Lexer& lexer) {
    if (lexer.accept(".")) return quote(lexer.name());
    lexer.expect("[");
    std::string key =
        lexer.token() == Lexer::Token::String ? quote(lexer.string()) : cat(lexer.integer());
    lexer.expect("]");
    return key;
  }

  const UserInput& read_input(Lexer& lexer) const {
    const std::string name = Lexer(read_key(lexer)).string();
    std::optional<Subtree> place = argument(name);
    if (!place) {
      // One of *args, which the export calls args_0, or one of **kwargs.
      const std::string key = read_key(lexer);
      if (name == "flat_args") return input_at(Lexer(key).integer(), lexer);
      place = argument(key.starts_with('"') ? Lexer(key).string() : cat(name, "_", key));
    }
    while (place && place->tree->kind != pt2::Tree::Kind::Leaf) {
      const std::string key = read_key(lexer);
      const std::vector<std::string>& keys = place->tree->keys;
      place = place->child(contains(keys, key) || key.starts_with('"') ? position_of(keys, key)
                                                                       : Lexer(key).integer());
    }
    return input_at(place ? place->first : -1, lexer);
  }

  const UserInput& input_at(int64_t position, const Lexer& lexer) const {
    if (position < 0 || position >= std::ssize(inputs_)) lexer.fail("there is no such input");
    return inputs_[position];
  }

  Expr read_number(const UserInput& input, const Lexer& lexer) {
    const Expr* number = std::get<Arg>(input.binding).as<Expr>();
    if (number == nullptr) lexer.fail(cat(input.name, " is not a number"));
    return show(cat("input '", input.name, "' = {}"), *number);
  }

  // Kernels see a row-major copy whatever the caller's strides are, so a guard on strides is
  // answered with the example's.
  Expr read_property(const UserInput& input, Lexer& lexer) {
    lexer.expect(".");
    const std::string property = lexer.name();
    if (property == "_base") return read_base_size(input, lexer);
    lexer.expect("(");
    lexer.expect(")");
    if (property == "storage_offset") {
      return symbols_.find(input.meta->offset).value_or(input.meta->offset.hint.value_or(0));
    }
    const int64_t axis = Lexer(read_key(lexer)).integer();
    if (axis < 0 || axis >= std::ssize(input.meta->sizes)) lexer.fail("there is no such axis");
    const pt2::Size& stride = input.meta->strides[axis];
    if (property == "stride") return symbols_.find(stride).value_or(stride.hint.value_or(1));
    if (property != "size") lexer.fail(cat("unknown property ", property));
    return show(cat("size {} on axis ", axis, " of input '", input.name, "'"),
                std::get<Alias>(input.binding).shape()[axis]);
  }

  static Error view_error(const std::string& input) {
    return Error{cat("the example of '", input, "' is a view; export with a clone of it")};
  }

  /// At run time an input has no `_base`, the tensor that the example was a view of. So the base's
  /// size becomes a new symbol.
  Expr read_base_size(const UserInput& input, Lexer& lexer) {
    for (const char* token : {".", "size", "(", ")"}) {
      if (!lexer.accept(token)) throw view_error(input.name);
    }
    return base_sizes_.try_emplace({input.name, read_key(lexer)}, symbol("base")).first->second;
  }

  /// Cancels each size of a `_base` that is a factor of both sides of an equation. Throws if one
  /// remains.
  Expr without_bases(Expr holds) const {
    for (const auto& [place, size] : base_sizes_) {
      if (holds.kind() == Kind::Eq && holds.arg(0).type() == DType::Index) {
        const auto [quotient, rest] =
            Polynomial(holds.arg(0) - holds.arg(1)).split(Polynomial(size));
        if (rest.is_zero()) holds = eq(quotient.expr(), 0);
      }
      if (depends_on(holds, size)) throw view_error(place.first);
    }
    return holds;
  }

  Expr show(const std::string& label, const Expr& value) {
    if (value.type() == DType::Index && !contains(labels_, label)) {
      labels_.push_back(label);
      shown_.push_back(value);
    }
    return value;
  }

  const pt2::Program& program_;
  const std::vector<UserInput>& inputs_;
  const SymbolTable& symbols_;
  std::vector<std::string> labels_;
  Exprs shown_;
  std::map<std::pair<std::string, std::string>, Expr> base_sizes_;  ///< By input and axis.
};

void assert_range(Builder& b, const std::string& size, Interval range, const SymbolTable& symbols) {
  bool of_inputs = true;
  const Expr value = pt2::parse_python(size, [&](const std::string& name, Lexer&) {
    of_inputs = of_inputs && symbols.find(name);
    return symbols.find(name).value_or(1);
  });
  // The graph itself asserts the ranges of data-dependent sizes.
  if (!of_inputs || value.type() != DType::Index) return;
  if (range.lo > 2) {
    b.assume(value >= range.lo, cat("expected the size ", size, " to be at least ", range.lo),
             {value}, "{}");
  }
  b.assume(value <= range.hi, cat("expected the size ", size, " to be at most ", range.hi), {value},
           "{}");
}

}  // namespace

void assert_guards(Builder& b, const pt2::Program& program, const std::vector<UserInput>& inputs,
                   const SymbolTable& symbols, Obstacles& obstacles) {
  const auto attempt = [&](const std::string& text, const std::function<void()>& action) {
    try {
      action();
    } catch (const Error& error) {
      obstacles.add(cat("cannot enforce the export's condition `", text, "`: ", error.what()));
    }
  };
  for (const auto& range : program.ranges) {
    attempt(range.first, [&] { assert_range(b, range.first, range.second, symbols); });
  }
  GuardReader reader(program, inputs, symbols);
  // An example that is a view brings guards on its `_base`, which no operator can see. They are
  // skipped, unless one of them equates a size of the base with another size.
  const auto is_on_base = [](const std::string& guard) {
    return guard.find("._base.") != std::string::npos;
  };
  const bool base_matters = std::ranges::any_of(program.guards, [&](const std::string& guard) {
    return is_on_base(guard) && guard.find("==") != std::string::npos;
  });
  for (const std::string& guard : program.guards) {
    if (is_on_base(guard) && !base_matters) continue;
    attempt(guard, [&] { reader.assert_guard(b, guard); });
  }
}

}  // namespace flambeau
