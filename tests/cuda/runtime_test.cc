// What the runtime asks of NVIDIA's libraries.
#include <cublasLt.h>
#include <cuda.h>

#include "mock.h"
#include "runtime/inputs.h"
#include "support.h"

namespace flambeau {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

std::shared_ptr<const Model> for_cuda(std::string_view text,
                                      const std::string& precision = "highest") {
  return compile_text(text, {.targets = parse_targets("cuda"), .precision = precision});
}

TensorView on_device(std::vector<float>& data, Ints shape, Ints strides = {}) {
  return {data.data(), DType::F32, std::move(shape), std::move(strides), false, {}, true};
}

constexpr const char* kLinear = R"(
  constant "w" %w: f32[3, 2] = [1, 2, 3, 4, 5, 6] constant "b" %b: f32[3] = [10, 20, 30]
  input "x" %x: f32[2, 2]
  main {
    %p = matmul(%x, %w) {transposed = true}
    %y = map(%p, %b) {shape = [2, 3], body = a0[i0, i1] + a1[i1]}
    return (%y)
  })";

class Cuda : public testing::Test {
 protected:
  void SetUp() override { mock_log() = {}; }
  void TearDown() override { EXPECT_THAT(mock_log().live, testing::IsEmpty()); }
};

TEST_F(Cuda, WeightsGoToTheDeviceOnceAndTheBiasIsAnEpilogue) {
  const auto model = for_cuda(kLinear, "high");
  std::vector<float> x{1, 0, 1, 1};
  for (int i = 0; i < 3; ++i) {
    EXPECT_THAT(floats_of(Session(model).run({{view_of(x, {2, 2})}})[0]),
                ElementsAre(11, 23, 35, 13, 27, 41));
  }
  EXPECT_EQ(mock_log().uploaded, (9 + 3 * 4) * sizeof(float));
  EXPECT_THAT(mock_log().first_arguments, testing::IsEmpty());
  EXPECT_EQ(mock_log().refused_images, 4);
}

TEST_F(Cuda, TensorsOnTheDeviceAreNotCopiedAndWorkGoesOnTheCallersStream) {
  Session session(for_cuda(R"(input "x" %x: f32[4]
    main { %y = map(%x) {shape = [4], body = -a0[i0]} return (%y) })"));
  std::vector<float> x(4);
  session.set_stream(&session);
  mock_log().streams.clear();
  DLManagedTensor* y = to_dlpack(std::move(session.run({{on_device(x, {4})}})[0]));
  EXPECT_EQ(y->dl_tensor.device.device_type, kDLCUDA);
  EXPECT_TRUE(mock_log().live.contains(y->dl_tensor.data));
  y->deleter(y);
  EXPECT_THAT(mock_log().first_arguments, ElementsAre(x.data()));
  EXPECT_THAT(mock_log().streams, ElementsAre(&session));
  EXPECT_EQ(mock_log().uploaded + mock_log().downloaded, 0);
}

TEST_F(Cuda, WeightsAreNotFreedWhileAnotherStreamMayReadThem) {
  {
    Session session(for_cuda(kLinear));
    std::vector<float> x(4);
    session.set_stream(&session);
    session.run({{on_device(x, {2, 2})}});
    EXPECT_THAT(mock_log().busy, ElementsAre(&session));
  }
  EXPECT_EQ(mock_log().unordered_frees, 0);
}

TEST_F(Cuda, OutputsOnTheDeviceDoNotGoThroughTheHost) {
  Session session(for_cuda(kLinear, "high"));
  std::vector<float> x{1, 0, 1, 1}, y(6);
  mock_log().uploaded = 0;
  session.run_into({{on_device(x, {2, 2})}}, {{on_device(y, {2, 3})}});
  EXPECT_THAT(y, ElementsAre(11, 23, 35, 13, 27, 41));
  EXPECT_EQ(mock_log().uploaded + mock_log().downloaded, 0);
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
  MockLog& mock = mock_log();
  EXPECT_THAT(message_with(mock.status_of_loading, CUDA_ERROR_UNSUPPORTED_PTX_VERSION),
              HasSubstr("a driver as new as"));
  EXPECT_THAT(message_with(mock.status_of_loading, CUDA_ERROR_OUT_OF_MEMORY),
              HasSubstr("failed to load"));
  EXPECT_THAT(message_with(mock.status_of_allocating, CUDA_ERROR_OUT_OF_MEMORY),
              HasSubstr("out of memory"));
  EXPECT_THAT(message_with(mock.status_of_allocating, CUDA_ERROR_ILLEGAL_ADDRESS),
              HasSubstr("an illegal address"));
  EXPECT_THAT(message_with(mock.status_of_choosing, CUBLAS_STATUS_NOT_SUPPORTED),
              HasSubstr("cannot multiply float32 [1, 2, 2] by [1, 3, 2]"));
}

TEST_F(Cuda, ALongBatchOfProductsIsCutUp) {
  constexpr int64_t kCount = 70'000;
  std::vector<float> a =
      mapped(sequence(0, kCount), [](int64_t i) { return static_cast<float>(i); });
  std::vector<float> b(kCount * 16, 2);
  Session session(for_cuda(R"(input "a" %a: f32[70000, 1, 1] input "b" %b: f32[70000, 1, 16]
    main { %y = matmul(%a, %b) return (%y) })",
                           "high"));
  const auto y =
      floats_of(session.run({{view_of(a, {kCount, 1, 1}), view_of(b, {kCount, 1, 16})}})[0]);
  for (const int64_t i : {1, 65'534, 65'535, 69'999}) EXPECT_EQ(y[16 * i + 15], 2 * i);
}

TEST_F(Cuda, ATensorOnTheDeviceMayHaveAnyStrides) {
  std::vector<float> x{1, 1, 9, 0, 1};
  EXPECT_THAT(
      floats_of(Session(for_cuda(kLinear, "high")).run({{on_device(x, {2, 2}, {1, 3})}})[0]),
      ElementsAre(11, 23, 35, 13, 27, 41));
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
    // Rounding to bfloat16 takes kernels, which do nothing here.
    if (precision != "medium") EXPECT_EQ(floats_of(y[0]), std::vector<float>(2 * 128 * 300, 512));
  }
  EXPECT_THAT(mock_log().compute_types, ElementsAre("32F", "TF32", "32F", "32F of 16BF"));
}

}  // namespace
}  // namespace flambeau
