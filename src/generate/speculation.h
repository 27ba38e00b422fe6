// Drafts for speculative decoding, by prompt lookup: a text that ends as it once did before is
// guessed to go on as it did then.
#pragma once

#include "base/containers.h"

namespace flambeau {

/// A step of up to so many tokens takes little longer than one of a single token, since its time
/// goes to reading the weights. Drafts take only the room that is left.
inline constexpr int64_t kCheapTokens = 8;

/// At most `most` tokens that may follow `tokens`. The longer the n-gram that matches, the more.
Ints draft_from_ngrams(const Ints& tokens, int64_t most);

}  // namespace flambeau
