// Reads graph IR from text. Types of results are inferred; where one is written, it is checked.
#include "expr/parse.h"

#include <bit>

#include "graph/builder.h"
#include "graph/settings.h"

namespace flambeau {
namespace {

class GraphParser {
 public:
  explicit GraphParser(std::string_view text) : lexer_(text) {}

  Module parse() {
    try {
      return module();
    } catch (const FormatError&) {
      throw;
    } catch (const Error& error) {
      throw FormatError(cat(lexer_.position(statement_), ": ", error.what()));
    }
  }

 private:
  Module module() {
    Module module;
    Builder main;
    for (begin_statement(); !lexer_.accept("main"); begin_statement()) {
      if (lexer_.accept("symbol")) {
        exprs_.declaration();
      } else if (lexer_.accept("constant")) {
        module.constants.push_back(constant());
      } else if (lexer_.accept("prepare")) {
        module.prepare = body(Builder());
      } else if (lexer_.accept("input")) {
        module.parameters.push_back(parameter(main));
      } else {
        lexer_.fail_expecting("symbol, constant, prepare, input or main");
      }
    }
    module.main = body(std::move(main));
    if (lexer_.accept("outputs")) {
      read(module.outputs);
    } else {
      const int64_t count = std::ssize(module.main.results) -
                            std::ranges::count_if(module.parameters, &Parameter::written);
      module.outputs = mapped(sequence(0, count), [](int64_t i) { return cat("output_", i); });
    }
    if (lexer_.accept("objects")) read(module.output_objects);
    if (lexer_.accept("complex")) module.complex_outputs = integers();
    if (lexer_.accept("structure")) module.structure = lexer_.string();
    lexer_.expect_end();
    verify(module);
    return module;
  }

  void begin_statement() { statement_ = lexer_.offset(); }

  Constant constant() {
    std::string name = lexer_.string();
    const std::string label = value_label();
    const Value value = bind(label, Value(annotation()));
    std::string data;
    if (lexer_.accept("=")) {
      lexer_.expect("[");
      const DType dtype = real_type(value.dtype());
      for (const int64_t bits : lexer_.list("]", [&] { return element_bits(dtype); })) {
        data.append(std::bit_cast<std::array<char, 8>>(bits).data(), size_of(dtype));
      }
    }
    return {value, std::move(name), Bytes::own(std::move(data))};
  }

  int64_t element_bits(DType dtype) {
    if (dtype == DType::F64) return std::bit_cast<int64_t>(lexer_.real());
    if (dtype == DType::F32) return std::bit_cast<int32_t>(static_cast<float>(lexer_.real()));
    return is_float(dtype) ? lexer_.integer() : wrap_to(dtype, lexer_.integer());
  }

  Parameter parameter(Builder& main) {
    Parameter parameter{lexer_.string()};
    const std::string label = value_label();
    bind(label, main.parameter(annotation()));
    if (lexer_.accept("state")) parameter.initial = value();
    parameter.written = lexer_.accept("written");
    if (lexer_.accept("strides")) parameter.strides = exprs_.list();
    if (lexer_.accept("example")) parameter.example = integers();
    if (lexer_.accept("object")) read(parameter.object);
    if (lexer_.accept("order")) parameter.order = integers();
    parameter.is_complex = lexer_.accept("complex");
    return parameter;
  }

  Function body(Builder b) {
    const Lexer::Nesting nesting(lexer_);
    lexer_.expect("{");
    while (!lexer_.accept("return")) node(b);
    const Values results = values();
    lexer_.expect("}");
    return b.finish(tensors_of(results));
  }

  Function region(const Builder& parent) {
    Builder b(&parent);
    lexer_.expect("(");
    lexer_.list(")", [&] {
      const std::string label = value_label();
      return bind(label, b.parameter(annotation()));
    });
    return body(std::move(b));
  }

  void node(Builder& b) {
    const size_t start = statement_ = lexer_.offset();
    using Result = std::pair<std::string, std::optional<TensorType>>;
    std::vector<Result> results;
    if (lexer_.peek() == "%") {
      results = lexer_.list("=", [&] {
        return Result{value_label(),
                      lexer_.peek() == ":" ? std::optional(annotation()) : std::nullopt};
      });
    }
    std::optional<Op> op = find_op(lexer_.peek());
    if (!op) lexer_.fail_expecting("an operator or return");
    lexer_.name();
    const Values inputs = values();
    for (int64_t i = 0; i < std::ssize(inputs); ++i) {
      exprs_.bind(cat("a", i), operand(i, inputs[i].dtype()));
    }
    if (lexer_.accept("{")) lexer_.list("}", [&] { return field(*op); });
    std::vector<Function> regions;
    while (lexer_.accept("do")) regions.push_back(region(b));

    statement_ = start;
    const Values outputs = b.emit_all(*op, tensors_of(inputs), std::move(regions));
    require(outputs.size() == results.size(), name_of(*op), " has ", outputs.size(), " results");
    for (size_t i = 0; i < outputs.size(); ++i) {
      const auto& [label, written] = results[i];
      const TensorType type = bind(label, outputs[i]).type();
      require(written.value_or(type) == type, "%", label, " is ", type, ", not ",
              written.value_or(type));
    }
  }

  std::string field(Op& op) {
    std::string name = lexer_.name();
    lexer_.expect("=");
    bool known = false;
    for_each_field(op, [&](std::string_view field_name, auto& member) {
      if (field_name != name) return;
      read(member);
      known = true;
    });
    require(known, name_of(op), " has no field ", name);
    if (const auto* map = std::get_if<Map>(&op)) {
      const Index index = coordinates(map->shape);
      for (size_t axis = 0; axis < index.size(); ++axis) exprs_.bind(cat("i", axis), index[axis]);
    }
    return name;
  }

  void read(bool& flag) {
    flag = lexer_.accept("true");
    if (!flag) lexer_.expect("false");
  }
  void read(int64_t& number) { number = checked_setting(lexer_.integer()); }
  void read(double& number) { number = lexer_.real(); }
  void read(DType& dtype) {
    dtype = parse_dtype(lexer_.name()).value_or(DType::Index);
    require(dtype != DType::Index, "expected a dtype");
  }
  void read(Ints& numbers) { numbers = mapped(integers(), checked_setting); }
  void read(std::string& text) { text = lexer_.string(); }
  void read(std::vector<std::string>& texts) {
    lexer_.expect("[");
    texts = lexer_.list("]", [&] { return lexer_.string(); });
  }
  void read(Types& types) {
    lexer_.expect("[");
    types = lexer_.list("]", [&] { return tensor_type(); });
  }
  void read(const NumberFormat*& format) { format = &number_format(lexer_.name()); }
  void read(Encoding& encoding) {
    read(encoding.format);
    encoding.packing = static_cast<Packing>(one_of(kPackingNames));
    if (lexer_.accept("by")) read(encoding.block);
    if (lexer_.accept("in")) read(encoding.super_block);
    for (const auto& [name, flag] : kEncodingFlags) encoding.*flag = lexer_.accept(name);
  }
  void read(Rotation& rotation) { rotation = static_cast<Rotation>(one_of(kRotationNames)); }
  void read(Combiner& combiner) { combiner = exprs_.combiner(); }
  void read(std::optional<Combiner>& combiner) {
    combiner = lexer_.accept("none") ? std::nullopt : std::optional(exprs_.combiner());
  }
  void read(Expr& e) { e = exprs_.expr(); }
  void read(Exprs& list) { list = exprs_.list(); }

  /// Reads one of the names, and returns its position.
  int64_t one_of(std::span<const std::string_view> names) {
    if (!contains(names, lexer_.peek())) lexer_.fail_expecting(join(names, " or "));
    return position_of(names, lexer_.name());
  }
  Ints integers() {
    lexer_.expect("[");
    return lexer_.list("]", [&] { return lexer_.integer(); });
  }

  TensorType annotation() {
    lexer_.expect(":");
    return tensor_type();
  }

  TensorType tensor_type() {
    TensorType type{exprs_.dtype(), exprs_.list()};
    require(type.dtype != DType::Index, "a tensor cannot hold indices");
    for (const Expr& size : type.shape) {
      require(size.type() == DType::Index && !refuted(size >= 0), size, " is not a size");
    }
    return type;
  }

  std::string value_label() {
    lexer_.expect("%");
    return lexer_.token() == Lexer::Token::Integer ? cat(lexer_.integer()) : lexer_.name();
  }

  Value bind(const std::string& label, const Value& made) {
    require(values_.emplace(label, made).second, "%", label, " is defined twice");
    return made;
  }

  Value value() {
    const std::string label = value_label();
    require(values_.contains(label), "%", label, " is not defined");
    return values_.at(label);
  }

  Values values() {
    lexer_.expect("(");
    return lexer_.list(")", [&] { return value(); });
  }

  Lexer lexer_;
  ExprParser exprs_{lexer_};
  std::map<std::string, Value> values_;
  size_t statement_ = 0;  ///< Where the current statement starts.
};

}  // namespace

bool looks_like_text_ir(std::string_view text) {
  constexpr std::array<std::string_view, 5> kOpenings{"symbol", "constant", "prepare", "input",
                                                      "main"};
  try {
    return contains(kOpenings, Lexer(text).peek());
  } catch (const FormatError&) {
    return false;
  }
}

Module parse_module(std::string_view text) { return GraphParser(text).parse(); }

}  // namespace flambeau
