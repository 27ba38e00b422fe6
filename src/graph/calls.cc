#include "graph/calls.h"

namespace flambeau {

CallMaker::CallMaker(const builtin::Traits& traits)
    : call_{.function = std::string(traits.name),
            .returns_borrowed = traits.returns_borrowed,
            .writable = traits.writable,
            .is_pure = traits.is_pure,
            .is_provisional = traits.is_provisional} {}

void CallMaker::input(const Value& value, const std::string& object) {
  inputs_.push_back(value);
  call_.objects.push_back(object);
}

void CallMaker::inputs(const Values& values) {
  for (const Value& value : values) input(value);
}

void CallMaker::output(const Value& value, const std::string& object) {
  outputs_.push_back(value);
  output_objects_.push_back(object);
}

Node CallMaker::finish(Exprs sizes) && {
  call_.results = types_of(outputs_);
  call_.objects = joined(std::move(call_.objects), output_objects_);
  call_.sizes = std::move(sizes);
  return {std::move(call_), std::move(inputs_), std::move(outputs_)};
}

bool draws_numbers(const Node& node) {
  return is_call_of<builtin::Draw>(node) ||
         std::ranges::any_of(node.regions, [](const Function& region) {
           return std::ranges::any_of(region.nodes, draws_numbers);
         });
}

}  // namespace flambeau
