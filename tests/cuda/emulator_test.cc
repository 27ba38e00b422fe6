// Planted faults, which show that the emulator would catch real ones.
#include "fixture.h"

namespace flambeau {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::Not;

TEST_F(Cuda, ATransposedOperandIsCaught) {
  std::vector<float> a = mapped(sequence(0, 256), [](int64_t i) { return static_cast<float>(i); });
  Session session(
      for_cuda(R"(input "a" %a: f32[16, 16] main { %y = matmul(%a, %a) return (%y) })", "high"));
  const auto corner = [&] { return floats_of(session.run({{view_of(a, {16, 16})}})[0])[0]; };
  EXPECT_EQ(corner(), 16 * 1240);  // Of the sum of the first squares.
  log.transposes_operand = true;
  EXPECT_NE(corner(), 16 * 1240);
}

TEST_F(Cuda, EachMissingBarrierIsCaught) {
  std::vector<float> a(70 * 40);
  for (size_t i = 0; i < a.size(); ++i) a[i] = static_cast<float>(i % 7);
  const char* text = R"(input "a" %a: f32[70, 40]
    main { %y = matmul(%a, %a) {transposed = true} return (%y) })";
  const auto result = [&](const std::shared_ptr<const Model>& model) {
    return floats_of(Session(model).run({{view_of(a, {70, 40})}})[0]);
  };
  const std::vector<float> expected = result(compile_text(text));
  EXPECT_EQ(result(for_cuda(text)), expected);
  for (const int barrier : {0, 1}) {  // Before the tiles are read, and before they are overwritten.
    log.missing_barrier = barrier;
    EXPECT_NE(result(for_cuda(text)), expected);
  }
}

TEST_F(Cuda, AFreeOnTheWrongStreamIsCaught) {
  const auto model = for_cuda(R"(symbol n: index
    input "x" %x: f32[n]
    main { %y = map(%x) {shape = [n], body = -a0[i0]} return (%y) })");
  std::vector<float> x(4096, 1), y(4), longer(4096);
  const auto result = [&] {
    Session session(model);
    session.set_stream(&y);
    session.run_into({{view_of(x, {4})}}, {{on_device(y, {4})}});
    // The longer input needs a new buffer, so the one that the first call reads is freed.
    session.run_into({{view_of(x, {4096})}}, {{on_device(longer, {4096})}});
    finish(&y);
    return y;
  };
  EXPECT_THAT(result(), Each(-1));
  log.frees_on_default_stream = true;
  EXPECT_THAT(result(), Each(Not(-1)));
}

TEST_F(Cuda, AMissingWaitIsCaught) {
  Session session(for_cuda(R"(input "x" %x: f32[1]
    main { %y = map(%x) {shape = [1], body = -a0[i0]} return (%y) })"));
  std::vector<float> x{1}, y{0};
  session.run_into({{on_device(x, {1})}}, {{on_device(y, {1})}});
  EXPECT_THAT(y, ElementsAre(0));
  finish();
  EXPECT_THAT(y, ElementsAre(-1));
}

}  // namespace
}  // namespace flambeau
