#include "flambeau/flambeau.h"
#include "support.h"

namespace flambeau {
namespace {

using testing::HasSubstr;

constexpr std::string_view kAccumulator = R"(
  constant "zeros" %zeros: f32[2] = [0.0, 0.0]
  input "x" %x: f32[2]
  input "total" %total: f32[2] state %zeros written
  main {
    %next = map(%x, %total) {shape = [2], body = a0[i0] + a1[i0]}
    return (%next, %next)
  })";

TEST(Session, KeepsItsOwnStateUntilReset) {
  const auto model = compile_text(kAccumulator);
  Session first(model), second(model);
  std::vector<float> x{1, 2};
  const auto add = [&](Session& session) {
    return floats_of(session.run({{view_of(x, {2})}})[0])[1];
  };
  EXPECT_EQ(add(first), 2);
  EXPECT_EQ(add(first), 4);
  EXPECT_EQ(add(second), 2);
  first.reset();
  EXPECT_EQ(add(first), 2);
}

TEST(Session, KeepsItsStateWhenGivenAnotherModels) {
  Session session(compile_text(kAccumulator));
  std::vector<float> x{1, 2};
  session.run({{view_of(x, {2})}});
  EXPECT_THROW(session.set_state({"short"}), InputError);
  EXPECT_THAT(floats_of(session.run({{view_of(x, {2})}})[0]), testing::ElementsAre(2, 4));
}

TEST(Session, WritesNoInputIfAnOutputHasTheWrongSize) {
  Session session(compile_text(R"(
    symbol u: index in 0..inf
    input "count" %count: i64[] input "x" %x: f32[2] written
    main {
      %next = map(%x) {shape = [2], body = a0[i0] + 1}
      item(%count) {symbol = u}
      %y = map(%next) {shape = [u], body = a0[0]}
      return (%y, %next)
    })"));
  Ints count{3};
  std::vector<float> x{1, 2}, y(3);
  const std::vector inputs{view_of(count, {}), view_of(x, {2})};
  EXPECT_THROW(session.run_into(inputs, {{view_of(y, {2})}}), InputError);
  session.run_into(inputs, {{view_of(y, {3})}});
  EXPECT_THAT(joined(x, y), testing::ElementsAre(2, 3, 2, 2, 2));
}

TEST(Session, MakesAnOutputInTheCallersMemory) {
  Session session(compile_text(R"(
    input "x" %x: f32[2] main { %y = map(%x) {shape = [2], body = a0[i0] + 1} return (%y) })"));
  void* written = nullptr;
  session.observe([&](const LaunchRecord& record) { written = record.call->buffers.back(); });
  std::vector<float> x{1, 2}, y(2), spread(3);
  const std::vector inputs{view_of(x, {2})};
  session.run_into(inputs, {{view_of(y, {2})}});
  EXPECT_EQ(written, y.data());
  // A later call must not use that memory again.
  x = {3, 4};
  session.run_into(inputs, {{{spread.data(), DType::F32, {2}, {2}}}});
  EXPECT_THAT(floats_of(session.run(inputs)[0]), testing::ElementsAre(4, 5));
  EXPECT_THAT(joined(y, spread), testing::ElementsAre(2, 3, 4, 0, 5));
}

// The calls outgrow what a session keeps, and the longest loop outgrows one list.
TEST(Session, ReplaysTheRightCommandsForEachShapeAndValue) {
  Session session(compile_text(R"(
    symbol n: index in 0..inf symbol count: index in 0..inf symbol step: index in 0..inf
    input "x" %x: f32[n] input "count" %count: i64[]
    main {
      item(%count) {symbol = count}
      assert() {condition = not(count == 13), message = "unlucky"}
      %y = loop(%x) {step = step, count = count} do (%a: f32[n]) {
        %b = map(%a) {shape = [n], body = a0[i0] + f32(n)}
        return (%b)
      }
      return (%y)
    })"));
  const auto call = [&](int64_t n, int64_t count) {
    std::vector<float> x(n, 1);
    Ints scalar{count};
    return floats_of(session.run({{view_of(x, {n}), view_of(scalar, {})}})[0]);
  };
  for (const int64_t count : {0, 3, 9000, 3, 9001, 9000, 0}) {
    for (const int64_t n : {2, 5, 0, 2}) {
      EXPECT_EQ(call(n, count), std::vector<float>(n, static_cast<float>(1 + n * count)));
    }
    EXPECT_EQ(message_of<InputError>([&] { call(2, 13); }), "unlucky");
  }
}

TEST(Artifact, RefusesACallThatDoesNotFitItsSignature) {
  const auto model = compile_text(R"(
    input "x" %x: i64[]
    main { call(%x) {function = "flambeau.cache.commit", objects = [""]} return (%x) })");
  EXPECT_THAT(message_of<FormatError>([&] { model->resident(); }),
              HasSubstr("flambeau.cache.commit does not fit its signature"));
}

TEST(Artifact, RefusesEveryTruncationAndDamageToCodeOrHeader) {
  const std::string whole(compile_text(kAccumulator)->file().view);
  for (size_t length = 0; length < whole.size(); length += 7) {
    EXPECT_THROW(Model(Bytes::own(whole.substr(0, length)), 1), FormatError);
  }
  for (const size_t place : {size_t{8}, size_t{200}, whole.size() - 50, whole.size() - 20}) {
    std::string damaged = whole;
    damaged[place] ^= 4;
    EXPECT_THROW(Model(Bytes::own(damaged), 1).resident(), FormatError);
  }
}

TEST(CApi, RunsAModelAndReportsEachFailure) {
  OutputFile file;
  compile(parse_module(kAccumulator), {}, file);
  FlambeauModel* model = nullptr;
  EXPECT_EQ(flambeau_model_load("/no/such/file", 0, &model), FLAMBEAU_FORMAT_ERROR);
  EXPECT_EQ(flambeau_model_load(nullptr, 0, &model), FLAMBEAU_INPUT_ERROR);
  ASSERT_EQ(flambeau_model_load(file.handle_path().c_str(), 0, &model), FLAMBEAU_OK);
  EXPECT_EQ(flambeau_model_input_count(model), 1);
  EXPECT_STREQ(flambeau_model_input_name(model, 0), "x");
  EXPECT_EQ(flambeau_model_output_name(model, flambeau_model_output_count(model)), nullptr);
  FlambeauSession* session = nullptr;
  ASSERT_EQ(flambeau_session_create(model, &session), FLAMBEAU_OK);
  flambeau_model_free(model);

  std::array<float, 3> data{5, 0, 7};
  int64_t size = 3, stride = 2;
  const DLTensor input{data.data(), {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, &size, &stride, 0};
  DLManagedTensor* output = nullptr;
  stride = 1;
  EXPECT_EQ(flambeau_session_run(session, &input, 1, &output, 1), FLAMBEAU_INPUT_ERROR);
  EXPECT_THAT(flambeau_last_error(), HasSubstr("input 'x': expected axis 0 to have size 2, got 3"));
  size = stride = 2;
  ASSERT_EQ(flambeau_session_run(session, &input, 1, &output, 1), FLAMBEAU_OK);
  flambeau_session_free(session);
  EXPECT_EQ(static_cast<const float*>(output->dl_tensor.data)[1], 7);
  output->deleter(output);
}

TEST(CApi, ChecksTheWeightsUnlessToldNotTo) {
  OutputFile whole, damaged;
  compile(parse_module(kAccumulator), {}, whole);
  std::string bytes(whole.map().view);
  bytes[read_header(whole.map()).weights()->Get(0)->offset()] ^= 1;
  damaged.append(bytes);
  const std::string path = damaged.handle_path();
  FlambeauModel* model = nullptr;
  EXPECT_EQ(flambeau_model_load(path.c_str(), 0, &model), FLAMBEAU_FORMAT_ERROR);
  const FlambeauLoadOptions options{.size = sizeof options, .no_verify = 1, .mmap = 1};
  ASSERT_EQ(flambeau_model_load_with(path.c_str(), &options, &model), FLAMBEAU_OK);
  EXPECT_EQ(flambeau_model_verify(model), FLAMBEAU_FORMAT_ERROR);
  flambeau_model_free(model);
}

TEST(CApi, FillsTheCallersOutputs) {
  OutputFile file;
  compile(parse_module(kAccumulator), {}, file);
  FlambeauModel* model = nullptr;
  FlambeauSession* session = nullptr;
  ASSERT_EQ(flambeau_model_load(file.handle_path().c_str(), 0, &model), FLAMBEAU_OK);
  EXPECT_EQ(flambeau_model_verify(model), FLAMBEAU_OK);
  ASSERT_EQ(flambeau_session_create(model, &session), FLAMBEAU_OK);
  flambeau_model_free(model);

  std::array<float, 2> x{5, 7};
  std::array<float, 3> y{};
  int64_t size = 2, wrong_size = 1, stride = 2;
  const DLTensor input{x.data(), {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, &size, nullptr, 0};
  const DLTensor output{y.data(), {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, &size, &stride, 0};
  const auto run_into = [&](const DLTensor& target) -> std::string {
    return flambeau_session_run_into(session, &input, 1, &target, 1) == FLAMBEAU_OK
               ? ""
               : flambeau_last_error();
  };
  DLTensor integers = output, small = output;
  integers.dtype.code = kDLInt;
  small.shape = &wrong_size;
  EXPECT_EQ(run_into(output), "");
  EXPECT_THAT(run_into(integers),
              HasSubstr("output 'output_0': expected dtype float32, got int32"));
  EXPECT_THAT(run_into(input), HasSubstr("shares memory with 'x'"));
  EXPECT_EQ(run_into(output), "");
  EXPECT_THAT(run_into(small), HasSubstr("expected the shape [2], got [1]"));
  EXPECT_EQ(run_into(output), "");
  EXPECT_THAT(y, testing::ElementsAre(15, 0, 21));
  flambeau_session_free(session);
}

}  // namespace
}  // namespace flambeau
