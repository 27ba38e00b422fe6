// The C API, through its C++ header.
#include <gmock/gmock.h>

#include <cstring>
#include <future>

#include "artifact_bytes.h"
#include "flambeau/flambeau.hpp"

namespace {

using flambeau::api::Cancellation;
using flambeau::api::Error;
using flambeau::api::Model;
using flambeau::api::Session;
using std::chrono::milliseconds;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pair;

const std::string& file() {
  static const std::string bytes = artifact_bytes({{"twice", R"(
    symbol n: index in 0..100
    input "x" %x: f32[n, 2] input "shift" %shift: i64[]
    main {
      %y = map(%x, %shift) {shape = [2 * n], body = a0[i0 / 2, i0 % 2] + f32(a1[])}
      return (%y, %shift)
    } outputs ["y", "same"])"},
                                                   {"count", R"(
    symbol count: index in 0..inf symbol step: index in 0..inf
    input "count" %count: i64[]
    main {
      item(%count) {symbol = count}
      %zero = map() {shape = [], body = f32(0.0)}
      %sum = loop(%zero) {step = step, count = count} do (%a: f32[]) {
        %b = map(%a) {shape = [], body = a0[] + 1}
        return (%b)
      }
      %y = map(%sum) {shape = [count], body = a0[]}
      return (%y)
    })"},
                                                   {"add", R"(
    constant "zero" %zero: f32[] = [0.0]
    input "x" %x: f32[] written input "total" %total: f32[] state %zero written
    main {
      %next = map(%x, %total) {shape = [], body = a0[] + a1[]}
      return (%next, %next, %next)
    })"}});
  return bytes;
}

Model loaded() { return Model::from_memory(file().data(), file().size()); }

std::pair<FlambeauStatus, std::string> failure_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return {error.status(), error.what()};
  }
  return {};
}

auto is_refusal(const char* text) { return Pair(FLAMBEAU_INPUT_ERROR, HasSubstr(text)); }

const std::array<float, 4> kX{1, 2, 3, 4};
const std::array<int64_t, 1> kTen{10}, kForever{int64_t{1} << 40};

float add_one(Session& session) {
  std::array<float, 1> x{1};
  return session.call({{"x", {x, {}}}}, {.method = "add"}).get<float>()[0];
}

TEST(PublicApi, DescribesMethodsAndAssets) {
  EXPECT_THAT(flambeau_version(), testing::MatchesRegex(R"([0-9]+\.[0-9]+\.[0-9]+)"));
  const Model model = loaded();
  ASSERT_EQ(model.methods().size(), 3);
  const FlambeauMethod& twice = model.method();
  EXPECT_STREQ(twice.name, "twice");
  ASSERT_EQ(twice.input_count, 2);
  const auto size = [](const FlambeauPort& port, size_t axis) {
    return std::tuple(std::string(port.sizes[axis].text), port.sizes[axis].least,
                      port.sizes[axis].most);
  };
  EXPECT_EQ(size(twice.inputs[0], 0), std::tuple("n", 0, 100));
  EXPECT_EQ(size(twice.inputs[0], 1), std::tuple("2", 2, 2));
  EXPECT_THAT(size(twice.outputs[0], 0), testing::FieldsAre(HasSubstr("n"), 0, 200));
  EXPECT_EQ(
      std::tuple(twice.inputs[1].rank, twice.inputs[1].dtype.code, twice.inputs[1].dtype.bits),
      std::tuple(0, kDLInt, 64));
  EXPECT_EQ(model.method("count").outputs[0].sizes[0].most, INT64_MAX);
  EXPECT_EQ(model.method("add").input_count, 1);
  EXPECT_EQ(model.method("add").inputs[0].is_written, 1);
  EXPECT_THAT(failure_of([&] { model.method("other"); }), is_refusal("other"));
  EXPECT_THAT(model.asset_names(), ElementsAre("labels"));
  EXPECT_EQ(model.asset("labels"), "cat\ndog\n");
}

TEST(PublicApi, TakesInputsByNameAndGivesOutputsByType) {
  Session session(loaded());
  const auto outputs = session.call({{"shift", {kTen, {}}}, {"x", {kX, {2, 2}}}});
  const auto y = outputs.get<float>("y");
  EXPECT_THAT(std::vector(y.begin(), y.end()), ElementsAre(11, 12, 13, 14));
  EXPECT_THAT(y.shape(), ElementsAre(4));
  EXPECT_EQ(outputs.get<int64_t>(1)[0], 10);
  EXPECT_THAT(failure_of([&] { outputs.get<double>("y"); }), is_refusal("another type"));
  EXPECT_THAT(failure_of([&] { outputs.get<float>("z"); }), is_refusal("no output 'z'"));
  EXPECT_THAT(failure_of([&] { session.call({{"x", {kX, {2, 2}}}, {"y", {kTen, {}}}}); }),
              is_refusal("(x, shift)"));
  EXPECT_THAT(failure_of([&] { session.call({{"x", {kX, {3, 2}}}}); }), is_refusal("4 elements"));
  const std::array<float, 1> fixed{1};
  EXPECT_THAT(failure_of([&] { session.call({{"x", {fixed, {}}}}, {.method = "add"}); }),
              is_refusal("const"));

  std::vector<float> into(4);
  std::array<int64_t, 1> same{};
  session.call_into({{"x", {kX, {2, 2}}}, {"shift", {kTen, {}}}},
                    {{"y", {into, {4}}}, {"same", {same, {}}}});
  EXPECT_THAT(into, ElementsAre(11, 12, 13, 14));
}

TEST(PublicApi, GivesTheShapesThatFollowFromTheInputs) {
  Session session(loaded());
  const Session::Shapes empty{{"y", {0}}, {"same", {}}}, six{{"y", {6}}, {"same", {}}};
  EXPECT_EQ(session.output_shapes({{"x", {3, 2}}, {"shift", {}}}), six);
  EXPECT_EQ(session.output_shapes({{"x", {0, 2}}, {"shift", {}}}), empty);
  EXPECT_THAT(failure_of([&] { session.output_shapes({{"x", {101, 2}}, {"shift", {}}}); }),
              is_refusal("101"));
  EXPECT_EQ(failure_of([&] { session.output_shapes({{"count", {}}}, "count"); }).first,
            FLAMBEAU_UNSUPPORTED_ERROR);
}

TEST(PublicApi, StopsACallAndTheSessionStillWorks) {
  Session session(loaded());
  const auto count = [&](const auto& steps, flambeau::api::CallOptions options) {
    options.method = "count";
    return failure_of([&] { session.call({{"count", {steps, {}}}}, options); }).first;
  };
  EXPECT_EQ(count(kForever, {.timeout = milliseconds(5)}), FLAMBEAU_TIMEOUT_ERROR);
  EXPECT_EQ(count(kTen, {.timeout = milliseconds(0)}), FLAMBEAU_TIMEOUT_ERROR);

  const Cancellation cancellation;
  auto endless = std::async(std::launch::async,
                            [&] { return count(kForever, {.cancellation = cancellation}); });
  // The model has state, so calls take turns. A deadline also ends the wait for a turn.
  while (count(kTen, {.timeout = milliseconds(20)}) == FLAMBEAU_OK) std::this_thread::yield();
  cancellation.trigger();
  EXPECT_EQ(endless.get(), FLAMBEAU_CANCELLED_ERROR);
  EXPECT_EQ(count(kTen, {.cancellation = cancellation}), FLAMBEAU_CANCELLED_ERROR);
  EXPECT_EQ(count(kTen, {}), FLAMBEAU_OK);
}

TEST(PublicApi, TrimmingKeepsTheStateAndEarlierResults) {
  Session session(loaded());
  const auto y = session.call({{"x", {kX, {2, 2}}}, {"shift", {kTen, {}}}}).get<float>();
  EXPECT_EQ(add_one(session), 1);
  session.trim();
  EXPECT_EQ(add_one(session), 2);
  EXPECT_EQ(session.call({{"count", {kTen, {}}}}, {.method = "count"}).get<float>()[9], 10);
  EXPECT_EQ(y[3], 14);
}

TEST(PublicApi, AViewKeepsATemporary) {
  const flambeau::api::Views inputs{{"x", {std::vector<float>{1, 2, 3, 4}, {2, 2}}},
                                    {"shift", {std::array{int64_t{10}}, {}}}};
  EXPECT_THAT(Session(loaded()).call(inputs).get<float>()[0], 11);
}

TEST(PublicApi, LoadsFromMemory) {
  std::string copy = " " + file();
  const Model copied = Model::from_memory(&copy[1], file().size());
  const FlambeauLoadOptions in_place{.size = sizeof in_place, .mmap = 1};
  EXPECT_THAT(failure_of([&] { Model::from_memory(&copy[1], file().size(), in_place); }),
              is_refusal("aligned"));
  EXPECT_EQ(failure_of([&] { Model::from_memory(&copy[1], file().size() / 2); }).first,
            FLAMBEAU_FORMAT_ERROR);
  std::ranges::fill(copy, 0);
  Session session(copied);
  EXPECT_EQ(add_one(session), 1);

  struct alignas(64) Line {
    std::array<char, 64> bytes;
  };
  std::vector<Line> lines(file().size() / sizeof(Line) + 1);
  std::memcpy(lines.data(), file().data(), file().size());
  Session borrowing(Model::from_memory(lines.data(), file().size(), in_place));
  EXPECT_EQ(add_one(borrowing), 1);
}

}  // namespace
