// Writes graph IR as text. graph/parse.cc reads it back.
#include "expr/print.h"

#include <bit>
#include <cstring>

#include "expr/syntax.h"
#include "expr/traverse.h"
#include "graph/ir.h"
#include "io/lexer.h"

namespace flambeau {
namespace {

constexpr size_t kLargestPrintedBytes = 1024;

class GraphPrinter {
 public:
  std::string print(const Module& module) {
    declare_symbols(module.main, /*with_hints=*/true);
    for (const Constant& constant : module.constants) print(constant);
    if (!module.prepare.nodes.empty()) {
      out_ << "prepare";
      print_body(module.prepare);
      out_ << "\n";
    }
    for (size_t i = 0; i < module.parameters.size(); ++i) {
      print(module.parameters[i], module.main.params[i]);
    }
    out_ << "main";
    print_body(module.main);
    out_ << "\noutputs [" << join(module.outputs, ", ", quote) << "]\n";
    if (!module.output_objects.empty()) out_ << "objects " << show(module.output_objects) << "\n";
    if (!module.complex_outputs.empty()) out_ << "complex " << show(module.complex_outputs) << "\n";
    if (!module.structure.empty()) out_ << "structure " << quote(module.structure) << "\n";
    return out_.str();
  }

  std::string print(const Function& function) {
    // This text identifies a kernel, so it omits the hints, which depend on the export's example.
    declare_symbols(function, /*with_hints=*/false);
    print_region(function);
    return out_.str();
  }

 private:
  void declare_symbols(const Function& function, bool with_hints) {
    const Node whole{Fused(), function.params, {}, {function}};
    for (const Expr& symbol : mentioned_symbols(whole)) {
      out_ << "symbol " << exprs_.declare(symbol);
      if (with_hints && symbol->hint) out_ << " hint " << *symbol->hint;
      out_ << "\n";
    }
  }

  /// Elements are printed as the integers of their bits, or as reals where that loses nothing.
  static std::string element(DType dtype, const char* bytes) {
    int64_t bits = 0;
    std::memcpy(&bits, bytes, size_of(dtype));
    if (dtype == DType::F64) return cat(Expr(std::bit_cast<double>(bits)));
    if (dtype == DType::F32) return cat(Expr(std::bit_cast<float>(static_cast<int32_t>(bits))));
    return cat(is_float(dtype) ? bits : wrap_to(dtype, bits));
  }

  void print(const Constant& constant) {
    out_ << "constant " << quote(constant.name) << " " << declaration(constant.value);
    const std::string_view data = constant.data.view;
    if (!data.empty() && data.size() <= kLargestPrintedBytes) {
      const DType dtype = real_type(constant.value.dtype());
      const auto at = [&](int64_t i) { return element(dtype, &data[i * size_of(dtype)]); };
      out_ << " = [" << join(sequence(0, std::ssize(data) / size_of(dtype)), ", ", at) << "]";
    }
    out_ << "\n";
  }

  void print(const Parameter& parameter, const Value& value) {
    out_ << "input " << quote(parameter.name) << " " << declaration(value);
    if (parameter.initial) out_ << " state " << name(*parameter.initial);
    if (parameter.written) out_ << " written";
    if (!parameter.strides.empty()) out_ << " strides " << exprs_.print(parameter.strides);
    if (!parameter.example.empty()) out_ << " example " << show(parameter.example);
    if (!parameter.object.empty()) out_ << " object " << quote(parameter.object);
    if (!parameter.order.empty()) out_ << " order " << show(parameter.order);
    if (parameter.is_complex) out_ << " complex";
    out_ << "\n";
  }

  void print_region(const Function& region) {
    out_ << " do (" << declarations(region.params) << ")";
    print_body(region);
  }

  void print_body(const Function& function) {
    out_ << " {\n";
    indent_ += "  ";
    for (const Node& node : function.nodes) print(node);
    out_ << indent_ << "return (" << names(function.results) << ")\n";
    indent_.resize(indent_.size() - 2);
    out_ << indent_ << "}";
  }

  void print(const Node& node) {
    out_ << indent_;
    if (!node.outputs.empty()) out_ << declarations(node.outputs) << " = ";
    out_ << name_of(node.op) << "(" << names(node.inputs) << ")";
    std::vector<std::string> fields;
    for_each_field(node.op, [&](std::string_view field, const auto& member) {
      fields.push_back(cat(field, " = ", show(member)));
    });
    if (!fields.empty()) out_ << " {" << join(fields) << "}";
    for (const Function& region : node.regions) print_region(region);
    out_ << "\n";
  }

  static std::string show(bool flag) { return flag ? "true" : "false"; }
  static std::string show(int64_t number) { return cat(number); }
  static std::string show(double number) { return cat(Expr(number)); }
  static std::string show(DType dtype) { return cat(dtype); }
  static std::string show(const Ints& numbers) { return cat("[", join(numbers), "]"); }
  static std::string show(const std::string& text) { return quote(text); }
  static std::string show(const std::vector<std::string>& texts) {
    return cat("[", join(texts, ", ", quote), "]");
  }
  static std::string show(const NumberFormat* format) { return cat(format->name); }
  static std::string show(const Encoding& encoding) {
    return cat(encoding.format->name, " ", kPackingNames.at(static_cast<size_t>(encoding.packing)),
               encoding.block == 0 ? "" : cat(" by ", encoding.block),
               encoding.super_block == 0 ? "" : cat(" in ", encoding.super_block),
               join(kEncodingFlags, "", [&](const auto& flag) {
                 return encoding.*flag.second ? cat(" ", flag.first) : "";
               }));
  }
  static std::string show(Rotation rotation) {
    return cat(kRotationNames.at(static_cast<size_t>(rotation)));
  }
  static std::string show(Combiner combiner) { return cat(spelling(combiner)); }
  static std::string show(std::optional<Combiner> combiner) {
    return combiner ? show(*combiner) : "none";
  }
  std::string show(const Expr& e) { return exprs_.print(e); }
  std::string show(const Exprs& list) { return exprs_.print(list); }
  std::string show(const TensorType& type) { return cat(type.dtype, exprs_.print(type.shape)); }
  std::string show(const Types& types) {
    return cat("[", join(types, ", ", [&](const TensorType& type) { return show(type); }), "]");
  }

  std::string name(const Value& value) {
    return cat("%", numbers_.try_emplace(value, numbers_.size()).first->second);
  }
  std::string names(const Values& values) {
    return join(values, ", ", [&](const Value& value) { return name(value); });
  }
  std::string declaration(const Value& value) { return cat(name(value), ": ", show(value.type())); }
  std::string declarations(const Values& values) {
    return join(values, ", ", [&](const Value& value) { return declaration(value); });
  }

  ExprPrinter exprs_;
  ByValue<size_t> numbers_;
  std::ostringstream out_;
  std::string indent_;
};

}  // namespace

std::string print(const Module& module) { return GraphPrinter().print(module); }
std::string print(const Function& function) { return GraphPrinter().print(function); }

}  // namespace flambeau
