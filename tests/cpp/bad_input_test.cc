#include "frontend/pt2/program.h"
#include "frontend/pt2/python.h"
#include "support.h"
#include "targets.h"

namespace flambeau {
namespace {

using testing::HasSubstr;

std::string repeated(std::string_view text, int64_t times) {
  return join(sequence(0, times), "", [&](int64_t) { return text; });
}

// A seed whose name starts with "bad" once found a fault.
TEST(Parsers, TakeEachGoodSeedAndRefuseEachBadOne) {
  int count = 0;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(FLAMBEAU_SEEDS)) {
    if (!entry.is_regular_file()) continue;
    const std::filesystem::path& path = entry.path();
    EXPECT_EQ(feed(path.parent_path().filename().string(), map_file(path).view),
              !path.filename().string().starts_with("bad"))
        << path;
    ++count;
  }
  EXPECT_GT(count, 20);
}

TEST(Limits, AreStatedWhenPassed) {
  const auto size = [](const std::string& text) {
    return message_of<FormatError>([&] {
      pt2::parse_python(text, [](const std::string& name, Lexer&) { return symbol(name); });
    });
  };
  EXPECT_THAT(size(repeated("(", 999)), HasSubstr("400 levels of nesting"));
  EXPECT_THAT(size("1.5" + repeated("*a", 3000)), HasSubstr("2000 levels in one expression"));
  EXPECT_THAT(size("1" + repeated("*(a+b)", 40)), HasSubstr("1024 terms"));
  EXPECT_THAT(size("(a**16)**16"), HasSubstr("64 factors"));
  EXPECT_THAT(size(repeated(" ", 70'000)), HasSubstr("65536 bytes"));
  EXPECT_THAT(message_of<FormatError>([] { pt2::parse_program(repeated("[", 999)); }),
              HasSubstr("200 levels"));
  EXPECT_THAT(message_of<FormatError>(
                  [] { parse_module(cat(R"(input "x" %x: f32[)", repeated("1,", 65), "]")); }),
              HasSubstr("64 axes"));
}

}  // namespace
}  // namespace flambeau
