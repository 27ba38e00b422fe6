// The options that forbid or force tokens, depending on the text so far. Each acts as the setting
// of that name does in transformers' `generate`.
#pragma once

#include "generate/request.h"

namespace flambeau {

/// Throws an InputError that names what is out of range.
void check_rules(const stored::DecodingT& rules, int64_t vocabulary);

/// It refers to the options and the source, and needs the options' stop tokens to be set.
class Rules {
 public:
  Rules(const RequestOptions& options, const Ints& source, int64_t prompt_tokens)
      : options_(options), source_(source), prompt_tokens_(prompt_tokens) {}

  /// For the token after `tokens`, which are the prompt and the reply so far.
  Adjustment after(const Ints& tokens) const {
    return [this, &tokens](std::span<float> logits) { return apply(tokens, logits); };
  }
  /// Whether the reply ends with the last of `tokens`, and why.
  Finish finish_of(const Ints& tokens) const;

 private:
  bool apply(const Ints& tokens, std::span<float> logits) const;
  /// The tokens that are allowed after this many, or none if nothing is forced there.
  std::span<const int> forced_after(int64_t length) const;
  Ints forbidden_after(const Ints& tokens) const;

  const RequestOptions& options_;
  const Ints& source_;
  int64_t prompt_tokens_;
};

}  // namespace flambeau
