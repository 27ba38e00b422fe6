// libFuzzer's entry points. FLAMBEAU_FUZZ names the parser; see scripts/fuzz.
#include <nlohmann/json.hpp>
#include <random>

#include "targets.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t room);

namespace {

using Json = nlohmann::json;

std::string_view parser() {
  static const char* name = std::getenv("FLAMBEAU_FUZZ");
  return name == nullptr ? "ir" : name;
}

void collect(Json& json, std::vector<Json*>& parts) {
  parts.push_back(&json);
  if (!json.is_structured()) return;
  for (Json& child : json) collect(child, parts);
}

/// Changes one part and leaves the JSON well formed, as a change of bytes seldom does.
void mutate(Json& root, std::mt19937& random) {
  constexpr std::array<int64_t, 12> kNumbers{-9, -2, -1,      0,         1,         2,
                                             3,  7,  1 << 30, INT64_MAX, INT64_MIN, 1LL << 40};
  std::vector<Json*> parts;
  collect(root, parts);
  Json& part = *parts[random() % parts.size()];
  if (part.is_number() && random() % 8 != 0) {
    part = kNumbers[random() % kNumbers.size()];
  } else if (part.is_string() && random() % 2 == 0) {
    std::string text = part;
    const size_t size = text.size();
    text.resize(size + 32);
    text.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(text.data()), size, text.size()));
    part = text;
  } else if (part.is_array() && !part.empty() && random() % 4 != 0) {
    const size_t position = random() % part.size();
    if (random() % 2 == 0) return part.erase(position);
    part.push_back(Json(part[position]));
  } else {
    if (random() % 8 != 0) {
      std::erase_if(parts, [&](const Json* other) { return other->type() != part.type(); });
    }
    part = Json(*parts[random() % parts.size()]);
  }
}

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t room, unsigned seed) {
  std::mt19937 random(seed);
  if (parser() != "program" || random() % 16 == 0) return LLVMFuzzerMutate(data, size, room);
  Json root = Json::parse(data, data + size, nullptr, false);
  if (root.is_discarded()) return LLVMFuzzerMutate(data, size, room);
  mutate(root, random);
  return root.dump(-1, ' ', false, Json::error_handler_t::ignore)
      .copy(reinterpret_cast<char*>(data), room);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  flambeau::feed(parser(), {reinterpret_cast<const char*>(data), size});
  return 0;
}
