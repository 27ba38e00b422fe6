// A model's methods, as the C API describes them.
#pragma once

#include <deque>

#include "flambeau/flambeau.h"
#include "runtime/inputs.h"
#include "runtime/model.h"

namespace flambeau {

/// It points into the model, which must outlive it.
class Signatures {
 public:
  explicit Signatures(const Model& model);
  Signatures(const Signatures&) = delete;
  Signatures& operator=(const Signatures&) = delete;

  const std::vector<FlambeauMethod>& methods() const { return methods_; }

 private:
  const FlambeauPort* add(const stored::Function& function, const Ports& ports);
  const FlambeauSize* add(const stored::Function& function, const stored::Port& port);

  std::deque<std::string> texts_;
  std::deque<std::vector<FlambeauSize>> sizes_;
  std::deque<std::vector<FlambeauPort>> ports_;
  std::vector<FlambeauMethod> methods_;
};

}  // namespace flambeau
