// Drafts for speculative decoding, by prompt lookup: if the text's last n-gram occurred earlier,
// the draft is the tokens that followed it there.
#pragma once

#include "base/containers.h"

namespace flambeau {

/// A step of up to this many tokens takes little longer than a step of one, since its time goes to
/// reading the weights. Drafts use only the part of this budget that the batch leaves.
inline constexpr int64_t kCheapTokens = 8;

/// Drafts at most `most` tokens to follow `tokens`. A longer matching n-gram gives a longer draft.
Ints draft_from_ngrams(const Ints& tokens, int64_t most);

}  // namespace flambeau
