#include "tools/inspect/graphviz.h"

#include <set>

#include "base/containers.h"
#include "runtime/vm/bytecode.h"

namespace flambeau {
namespace {

using stored::Opcode;

/// A string that Graphviz shows as it is.
std::string label(std::string_view text) {
  std::string quoted = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\') quoted += '\\';
    quoted += c == '\n'  ? "\\n"
              : c == '&' ? "&amp;"
                         : std::string(1, static_cast<unsigned char>(c) < ' ' ? ' ' : c);
  }
  return quoted + '"';
}

class GraphvizWriter {
 public:
  explicit GraphvizWriter(const stored::VariantT& variant) : variant_(variant) {}

  std::string draw() && {
    for (const auto& function : variant_.functions) {
      text_ += cat("subgraph cluster_", nodes_++, " {\n  label=", label(function->name), "\n");
      draw(*function);
      text_ += "}\n";
    }
    return cat("digraph {\nnode [shape=box]\n", text_, "}\n");
  }

 private:
  /// For each slot, the nodes that may have filled it.
  using Writers = std::map<int, std::set<int>>;

  void draw(const stored::FunctionT& function) {
    writers_.clear();
    for (const auto& port : function.inputs) add_port(*port, {}, {port->slot});
    std::map<int64_t, Writers> at_landing;
    std::set<int> varying;  // Registers that are written. The others are constants.
    for (int64_t i = 0; i <= std::ssize(function.code); ++i) {
      merge(at_landing[i], writers_);
      if (i == std::ssize(function.code)) break;
      const stored::Instruction& instruction = function.code[i];
      if (sets_register(instruction.opcode())) varying.insert(instruction.a());
      if (instruction.opcode() == Opcode::JumpUnless && instruction.b() > i) {
        merge(writers_, at_landing[instruction.b()]);
        const bool is_taken =
            !varying.contains(instruction.a()) && item(function.registers, instruction.a()) == 0;
        if (is_taken) writers_.clear();
      }
      follow(function, instruction);
    }
    for (const auto& port : function.outputs) add_port(*port, {port->slot}, {});
  }

  static void merge(const Writers& from, Writers& into) {
    for (const auto& [slot, nodes] : from) into[slot].insert(nodes.begin(), nodes.end());
  }

  void follow(const stored::FunctionT& function, const stored::Instruction& instruction) {
    const int a = instruction.a(), b = instruction.b();
    const auto slots = [](const auto& ports) {
      return mapped(ports, [](const auto& port) { return port->slot; });
    };
    if (instruction.opcode() == Opcode::Reserve) writers_.erase(a);
    if (instruction.opcode() == Opcode::Copy) writers_[a] = writers_[b];
    if (instruction.opcode() == Opcode::Swap) std::swap(writers_[a], writers_[b]);
    if (instruction.opcode() == Opcode::Call) {
      const stored::CallT& call = *item(function.calls, a);
      add(call.function, "", slots(call.inputs), slots(call.outputs));
    }
    if (instruction.opcode() == Opcode::Launch) {
      const stored::LaunchT& launch = *item(function.launches, a);
      const int64_t count = std::ssize(launch.slots);
      add(cat(item(variant_.kernels, launch.kernel), "\n", launch.origin), "", launch.slots,
          mapped(sequence(count - launch.results, count),
                 [&](int64_t i) { return item(launch.slots, i); }));
    }
  }

  void add_port(const stored::PortT& port, const std::vector<int>& reads,
                const std::vector<int>& writes) {
    add(cat(port.name, "\n", port.shape), ", shape=ellipse", reads, writes);
  }

  void add(const std::string& name, std::string_view style, const std::vector<int>& reads,
           const std::vector<int>& writes) {
    const int node = nodes_++;
    text_ += cat("  ", node, " [label=", label(name), style, "]\n");
    std::set<int> sources;
    for (const int slot : reads) sources.insert(writers_[slot].begin(), writers_[slot].end());
    for (const int source : sources) text_ += cat("  ", source, " -> ", node, "\n");
    for (const int slot : writes) writers_[slot] = {node};
  }

  const stored::VariantT& variant_;
  std::string text_;
  int nodes_ = 0;
  Writers writers_;
};

}  // namespace

std::string draw(const stored::VariantT& variant) { return GraphvizWriter(variant).draw(); }

}  // namespace flambeau
