// One function for each parser, which libFuzzer and the replay of its seeds share.
#pragma once

#include <string_view>

namespace flambeau {

/// Gives whether the parser took the input. It may refuse it, but nothing worse may happen.
/// The names are those of the folders in seeds/.
bool feed(std::string_view parser, std::string_view input);

}  // namespace flambeau
