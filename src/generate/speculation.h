// Drafts for speculative decoding, by prompt lookup: a text that ends as it once did before is
// guessed to go on as it did then.
#pragma once

#include "base/containers.h"

namespace flambeau {

/// At most `most` tokens that may follow `tokens`. The longer the n-gram that matches, the more.
Ints draft_from_ngrams(const Ints& tokens, int64_t most);

}  // namespace flambeau
