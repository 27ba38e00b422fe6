// The samples that a language model is calibrated on.
#pragma once

#include "base/progress.h"
#include "tools/quantise/samples.h"

namespace flambeau {

/// `texts` are token ids. With none, the model writes its own from a fixed seed: each starts with
/// the tokens `start` and then a random one. An encoder-decoder reads the texts, or else random
/// tokens, and its decoder always writes its own.
Samples language_samples(std::vector<Ints> texts, Ints start, Progress progress);

}  // namespace flambeau
