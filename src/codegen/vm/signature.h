// The start of a function's bytecode: finds each symbol in the inputs' sizes, and checks the rest.
#pragma once

#include "codegen/vm/assembler.h"
#include "graph/ir.h"

namespace flambeau {

struct BoundInput {
  const Parameter& parameter;
  Value value;
  int slot;
};

/// Gives the port of each input.
std::vector<std::unique_ptr<stored::PortT>> bind_inputs(Assembler& code,
                                                        const std::vector<BoundInput>& inputs);

std::unique_ptr<stored::PortT> make_port(const std::string& name, const Value& value, int slot,
                                         std::vector<int> size_registers);

/// The symbols in the sizes of the inputs, with their ranges.
std::vector<std::unique_ptr<stored::SymbolT>> describe_symbols(const Values& inputs);

}  // namespace flambeau
