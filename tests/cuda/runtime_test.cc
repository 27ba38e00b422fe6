// What the runtime asks of NVIDIA's libraries.
#include <cublasLt.h>

#include "fixture.h"
#include "runtime/devices/cuda_toolkit.h"
#include "runtime/inputs.h"

namespace flambeau {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr const char* kLinear = R"(
  constant "w" %w: f32[3, 2] = [1, 2, 3, 4, 5, 6] constant "b" %b: f32[3] = [10, 20, 30]
  input "x" %x: f32[2, 2]
  main {
    %p = matmul(%x, %w) {transposed = true}
    %y = map(%p, %b) {shape = [2, 3], body = a0[i0, i1] + a1[i1]}
    return (%y)
  })";

constexpr const char* kLayers = R"(
  constant "w" %w: f32[2, 2] = [1, 2, 0, 1]
  input "x" %x: f32[2, 2]
  main {
    %a = softmax(%x) {axis = 1} %b = matmul(%a, %w) %c = softmax(%b) {axis = 0}
    %d = matmul(%c, %w) %e = softmax(%d) {axis = 1} %y = matmul(%e, %w)
    return (%y)
  })";

constexpr const char* kTwoChecks = R"(
  symbol first: index symbol second: index
  input "i" %i: i64[1]
  main {
    %a = map(%i) {shape = [], body = a0[0] - i64(1)}
    item(%a) {symbol = first}
    assert() {condition = 0 <= first, message = "not positive"}
    %b = map(%i) {shape = [], body = i64(9) - a0[0]}
    item(%b) {symbol = second}
    assert() {condition = 0 <= second, message = "not a digit"}
    %y = map(%i) {shape = [1], body = f32(a0[0])}
    return (%y)
  })";

TEST_F(Cuda, WeightsGoToTheDeviceOnceAndTheBiasIsAnEpilogue) {
  const auto model = for_cuda(kLinear, "high");
  std::vector<float> x{1, 0, 1, 1};
  for (int i = 0; i < 3; ++i) {
    EXPECT_THAT(floats_of(Session(model).run({{view_of(x, {2, 2})}})[0]),
                ElementsAre(11, 23, 35, 13, 27, 41));
  }
  EXPECT_EQ(log.uploaded, (9 + 3 * 4) * sizeof(float));
  EXPECT_THAT(log.first_arguments, testing::IsEmpty());
  EXPECT_EQ(log.refused_images, 4);
}

TEST_F(Cuda, TensorsOnTheDeviceAreNotCopiedAndWorkGoesOnTheCallersStream) {
  Session session(for_cuda(R"(input "x" %x: f32[4]
    main { %y = map(%x) {shape = [4], body = -a0[i0]} return (%y) })"));
  std::vector<float> x(4);
  session.set_stream(&session);
  log.streams.clear();
  DLManagedTensor* y = to_dlpack(std::move(session.run({{on_device(x, {4})}})[0]));
  EXPECT_EQ(y->dl_tensor.device.device_type, kDLCUDA);
  EXPECT_TRUE(log.live.contains(y->dl_tensor.data));
  y->deleter(y);
  EXPECT_THAT(log.first_arguments, ElementsAre(x.data()));
  EXPECT_THAT(log.streams, ElementsAre(&session));
  EXPECT_EQ(log.uploaded + log.downloaded, 0);
  finish(&session);
}

TEST_F(Cuda, WeightsAreNotFreedWhileAnotherStreamMayReadThem) {
  std::vector<float> x{1, 0, 1, 1}, y(6);
  {
    Session session(for_cuda(kLinear));
    session.set_stream(&session);
    session.run_into({{on_device(x, {2, 2})}}, {{on_device(y, {2, 3})}});
    EXPECT_THAT(y, Each(0));
  }
  EXPECT_THAT(y, ElementsAre(11, 23, 35, 13, 27, 41));
}

TEST_F(Cuda, OutputsOnTheDeviceDoNotGoThroughTheHost) {
  Session session(for_cuda(kLinear, "high"));
  std::vector<float> x{1, 0, 1, 1}, y(6);
  log.uploaded = 0;
  session.run_into({{on_device(x, {2, 2})}}, {{on_device(y, {2, 3})}});
  finish();
  EXPECT_THAT(y, ElementsAre(11, 23, 35, 13, 27, 41));
  EXPECT_EQ(log.uploaded + log.downloaded, 0);
}

TEST_F(Cuda, EachFailureIsToldAsWhatItIs) {
  const auto model = for_cuda(kLinear, "high");
  std::vector<float> x(4);
  const auto message_with = [&](int& status, int failure) {
    status = failure;
    const std::string message = message_of([&] { Session(model).run({{view_of(x, {2, 2})}}); });
    status = 0;
    return message;
  };
  EXPECT_THAT(message_with(log.status_of_loading, CUDA_ERROR_UNSUPPORTED_PTX_VERSION),
              HasSubstr("a driver as new as"));
  EXPECT_THAT(message_with(log.status_of_loading, CUDA_ERROR_OUT_OF_MEMORY),
              HasSubstr("failed to load"));
  EXPECT_THAT(message_with(log.status_of_allocating, CUDA_ERROR_OUT_OF_MEMORY),
              HasSubstr("out of memory"));
  EXPECT_THAT(message_with(log.status_of_allocating, CUDA_ERROR_ILLEGAL_ADDRESS),
              HasSubstr("an illegal address"));
  EXPECT_THAT(message_with(log.status_of_choosing, CUBLAS_STATUS_NOT_SUPPORTED),
              HasSubstr("cannot multiply float32 [1, 2, 2] by [1, 3, 2]"));
}

TEST_F(Cuda, AnImageThatSuitsIsFoundHoweverTheDriverRefusesTheOthers) {
  std::vector<float> x{1, 0, 1, 1};
  for (const int status : {CUDA_ERROR_INVALID_SOURCE, CUDA_ERROR_NOT_SUPPORTED}) {
    log.status_of_foreign_image = status;
    EXPECT_THAT(floats_of(Session(for_cuda(kLinear)).run({{view_of(x, {2, 2})}})[0]),
                ElementsAre(11, 23, 35, 13, 27, 41));
  }
}

TEST_F(Cuda, ALongBatchOfProductsIsCutUp) {
  constexpr int64_t kCount = 70'000;
  std::vector<float> a = mapped(sequence(0, kCount), [](int64_t i) {
    return static_cast<float>(i % 1021);
  });  // TF32 holds these.
  std::vector<float> b(kCount * 16, 2);
  Session session(for_cuda(R"(input "a" %a: f32[70000, 1, 1] input "b" %b: f32[70000, 1, 16]
    main { %y = matmul(%a, %b) return (%y) })",
                           "high"));
  const auto y =
      floats_of(session.run({{view_of(a, {kCount, 1, 1}), view_of(b, {kCount, 1, 16})}})[0]);
  for (const int64_t i : {1, 65'534, 65'535, 69'999}) EXPECT_EQ(y[16 * i + 15], 2 * (i % 1021));
}

TEST_F(Cuda, TensorsOnTheDeviceMayHaveAnyStridesAndNeedNoWait) {
  Session session(for_cuda(kLinear, "high"));
  std::vector<float> x{1, 1, 9, 0, 1}, y(6);
  log.waits = 0;
  session.run_into({{on_device(x, {2, 2}, {1, 3})}}, {{on_device(y, {2, 3}, {1, 2})}});
  EXPECT_EQ(log.waits, 0);
  finish();
  EXPECT_THAT(y, ElementsAre(11, 13, 23, 27, 35, 41));
}

TEST_F(Cuda, ASliceThatIsNotAlignedForWideLoadsIsCopiedOnTheDevice) {
  Session session(for_cuda(R"(input "x" %x: f32[4]
    main { %y = map(%x) {shape = [4], body = -a0[i0]} return (%y) })"));
  std::vector<float> x{0, 1, 2, 3, 4}, y(5);
  TensorView from = on_device(x, {4}), to = on_device(y, {4});
  from.data = &x[1];
  to.data = &y[1];
  session.run_into({&from, 1}, {&to, 1});
  finish();
  EXPECT_THAT(y, ElementsAre(0, -1, -2, -3, -4));
  EXPECT_EQ(log.uploaded + log.downloaded, 0);
}

TEST_F(Cuda, AWarmCallReplaysAGraphBetweenItsEndsAndNeverWaits) {
  Session session(for_cuda(kLayers)), on_cpu(compile_text(kLayers));
  for (int call = 0; call < 5; ++call) {
    std::vector<float> x{1, 0, 3, static_cast<float>(call)}, y(4);
    static_cast<emulator::Counts&>(log) = {};
    session.set_stream(call % 2 == 0 ? nullptr : &session);
    session.run_into({{on_device(x, {2, 2})}}, {{on_device(y, {2, 2})}});
    EXPECT_EQ(log.waits, 0);
    EXPECT_EQ(log.captures, 0);  // Another thread's wait for the whole device would spoil one.
    if (call >= 3) EXPECT_EQ(std::pair(log.graphs, log.kernels), std::pair(1L, 2L));
    finish(call % 2 == 0 ? nullptr : &session);
    EXPECT_THAT(y, testing::Pointwise(testing::FloatNear(2e-3),
                                      floats_of(on_cpu.run({{view_of(x, {2, 2})}})[0])));
  }
}

TEST_F(Cuda, ACallOnAnotherStreamFollowsTheLast) {
  Session session(for_cuda(R"(constant "zero" %zero: f32[1] = [0]
    input "sum" %sum: f32[1] state %zero written input "x" %x: f32[1]
    main { %y = map(%sum, %x) {shape = [1], body = a0[i0] + a1[i0]} return (%y, %y) })"));
  std::vector<float> x{1}, y{0};
  for (void* stream : std::vector<void*>{&x, &y}) {
    session.set_stream(stream);
    session.run_into({{on_device(x, {1})}}, {{on_device(y, {1})}});
  }
  finish(&y);
  EXPECT_THAT(y, ElementsAre(2));
}

TEST_F(Cuda, AllChecksOnDataAndTheOutputsShareOneWait) {
  Session session(for_cuda(kTwoChecks));
  std::vector<float> y(1);
  const auto call = [&](int64_t number) {
    Ints i{number};
    session.run_into({{on_device(i, {1})}}, {{view_of(y, {1})}});
  };
  EXPECT_THAT(message_of<InputError>([&] { call(0); }), HasSubstr("not positive"));
  EXPECT_THAT(message_of<InputError>([&] { call(10); }), HasSubstr("not a digit"));
  log.waits = 0;
  call(7);
  EXPECT_EQ(log.waits, 1);
  EXPECT_THAT(y, ElementsAre(7));
}

TEST_F(Cuda, AStreamThatIsBeingCapturedIsRefused) {
  Session session(for_cuda(kLinear));
  auto* stream = reinterpret_cast<CUstream>(&session);
  cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
  EXPECT_THAT(message_of<UnsupportedError>([&] { session.set_stream(stream); }),
              HasSubstr("being captured"));
  CUgraph graph = nullptr;
  cuStreamEndCapture(stream, &graph);
  cuGraphDestroy(graph);
}

TEST_F(Cuda, TellsWhatIsFreeOnTheCard) {
  log.free_bytes = 12'345;
  EXPECT_EQ(cuda_device().free_bytes(), 12'345);
}

TEST_F(Cuda, ThePoolKeepsAllThatIsFreed) {
  cuda_device();
  EXPECT_EQ(emulator::release_threshold(), UINT64_MAX);
}

// The loader's path has a real one of 13 too, if this was built with its headers.
TEST_F(Cuda, ALibraryThatTheProcessHasIsTakenFirst) {
  int major = 0, minor = 0;
  int (*version)(int*, int*) = open_cuda_library("nvrtc")["nvrtcVersion"];
  version(&major, &minor);
  EXPECT_EQ(major, 12);
}

TEST_F(Cuda, AModelForTheCpuRefusesATensorOnTheDevice) {
  std::vector<float> x(4);
  EXPECT_THAT(
      message_of<InputError>([&] { Session(compile_text(kLinear)).run({{on_device(x, {2, 2})}}); }),
      HasSubstr("input 'x': it is in a GPU's memory"));
}

TEST_F(Cuda, EachPolicyAsksForItsOwnComputeType) {
  std::vector<float> a(2 * 128 * 256, 1), b(2 * 256 * 300, 2);
  for (const std::string precision : {"highest", "high", "conv=high", "medium"}) {
    Session session(for_cuda(R"(input "a" %a: f32[2, 128, 256] input "b" %b: f32[2, 256, 300]
      main { %y = matmul(%a, %b) return (%y) })",
                             precision));
    const auto y = session.run({{view_of(a, {2, 128, 256}), view_of(b, {2, 256, 300})}});
    EXPECT_EQ(floats_of(y[0]), std::vector<float>(2 * 128 * 300, 512));
  }
  EXPECT_THAT(log.compute_types, ElementsAre("full", "TF32", "full", "16BF"));
}

}  // namespace
}  // namespace flambeau
