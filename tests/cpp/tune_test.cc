#include "tools/tune/tune.h"

#include "support.h"

namespace flambeau {
namespace {

TEST(Tune, DropsAWrongCandidateAndNoOther) {
  const Module module = parse_module(R"(
    input "x" %x: f32[8, 8]
    main {
      %a = softmax(%x) {axis = 1}
      %b = layer_norm(%a) {axes = [1]}
      return (%b)
    })");
  // Each kernel gets one knob. The norm's changes its result too little for the spot check.
  const auto planted = [](Function body, const Target& target, Knobs& knobs) {
    const bool is_set = knobs.choose("planted", 0, {0, 1}) == 1;
    auto* norm = std::get_if<LayerNorm>(&body.nodes.back().op);
    if (is_set && norm != nullptr) norm->epsilon *= 1.01;
    return cpu_schedule(body, target, knobs);
  };
  std::vector<float> x =
      mapped(sequence(0, 64), [](int64_t i) { return std::cos(static_cast<float>(i * i)); });
  TuningRecords records;
  TuningStatus last;
  tune(
      module, {}, 1, [&](Session& session) { return session.run({{view_of(x, {8, 8})}}); }, records,
      [&](const TuningStatus& status) {
        last = status;
        return true;
      },
      planted);
  // If noise makes the right candidate look faster, its knob's first value is tried too.
  EXPECT_THAT(last.tried, testing::AnyOf(2, 3));
  EXPECT_EQ(last.wrong, 1);
}

}  // namespace
}  // namespace flambeau
