#include "runtime/random_stream.h"

#include <unistd.h>

#include "base/error.h"

namespace flambeau {

std::array<uint64_t, 2> RandomStream::next() {
  if (seed) return {*seed, draws++};
  std::array<uint64_t, 2> words{};
  require(getentropy(words.data(), sizeof words) == 0,
          "the system gives no random numbers; give the session a seed");
  return words;
}

}  // namespace flambeau
