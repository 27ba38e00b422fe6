// The steps of a language model that `bench` and `profile` measure.
#pragma once

#include "cli/shapes.h"
#include "generate/decoder.h"

namespace flambeau {

/// One call of `main` or `encode`, on made-up tokens, which can be made again and again.
class RepeatedStep {
 public:
  /// It reads these entries of `shapes`: `ids`, the total number of new tokens; `sequences`, how
  /// many sequences they are divided among; `cache`, the tokens that each sequence has already; and
  /// `source`, the length of an encoder's input.
  RepeatedStep(std::shared_ptr<const Model> model, bool encodes, Shapes shapes);

  Session& session() { return decoder_.session(); }
  void run();
  int64_t tokens() const { return encodes_ ? decoder_.length_of(source_) : tokens_; }
  std::string describe() const;

 private:
  Decoder decoder_;
  bool encodes_;
  int64_t tokens_, context_;
  Source source_;
  ObjectRef cache_;
  std::vector<Decoder::Row> rows_;
};

}  // namespace flambeau
