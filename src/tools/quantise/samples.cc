#include "tools/quantise/samples.h"

#include <cmath>
#include <numeric>

#include "runtime/inputs.h"
#include "tools/bisect/compare.h"

namespace flambeau {
namespace {

constexpr size_t kFewCalls = 4;  // Of each method.

/// Whether the numbers look like independent draws from a uniform or a normal distribution. Images
/// and sounds resemble their neighbours, and the ids of real tokens are skewed.
bool looks_like_noise(std::vector<double> x) {
  constexpr double kFewest = 64, kDeviations = 4;
  const auto count = static_cast<double>(x.size());
  if (count < kFewest) return false;
  const double mean = std::reduce(x.begin(), x.end()) / count;
  for (double& each : x) each -= mean;
  const auto moment = [&](int power) {
    return std::transform_reduce(x.begin(), x.end(), 0.0, std::plus(),
                                 [&](double each) { return std::pow(each, power); }) /
           count;
  };
  const double variance = moment(2), skew = moment(3) / std::pow(variance, 1.5);
  const double kurtosis = moment(4) / (variance * variance);
  const double correlation =
      std::inner_product(x.begin() + 1, x.end(), x.begin(), 0.0) / (count * variance);
  // Each estimate has a variance of this over the count.
  const auto is_near = [&](double estimate, double expected, double spread) {
    return std::abs(estimate - expected) < kDeviations * std::sqrt(spread / count);
  };
  return is_near(correlation, 0, 1) && ((is_near(skew, 0, 6) && is_near(kurtosis, 3, 24)) ||
                                        (is_near(skew, 0, 2.1) && is_near(kurtosis, 1.8, 1.4)));
}

struct Call {
  int method;
  std::vector<OutputTensor> inputs;
};

class Calls {
 public:
  Calls(SampleReader read, std::function<void(const std::string&)> warn)
      : read_(std::move(read)), warn_(std::move(warn)) {}

  std::vector<OutputTensor> run(Session& session, size_t most) {
    if (calls_.empty()) read(session.model());
    session.set_random({0});  // Builds are compared, so they must draw the same numbers.
    std::vector<OutputTensor> outputs;
    std::map<int, size_t> made;
    for (const Call& call : calls_) {
      if (made[call.method]++ >= most) continue;
      // The model may write to its inputs.
      const auto copies =
          mapped(call.inputs, [](const OutputTensor& x) { return copy_of(x.view()); });
      std::ranges::move(session.run(mapped(copies, std::mem_fn(&OutputTensor::view)), call.method),
                        std::back_inserter(outputs));
    }
    return outputs;
  }

 private:
  void read(const Model& model) {
    constexpr int64_t kMostStudied = 1 << 16;
    std::string noisy;
    read_(model, [&](int method, std::span<const TensorView> inputs) {
      const stored::Function& function = model.function(method);
      check_inputs(function, inputs, Backend::Cpu);
      if (std::ranges::any_of(*function.inputs(),
                              [](const auto* port) { return port->object(); })) {
        throw InputError("a sample cannot hold an object, such as a cache");
      }
      const Call& call = calls_.emplace_back(method, mapped(inputs, copy_of));
      for (size_t i = 0; i < inputs.size() && noisy.empty(); ++i) {
        if (!looks_like_noise(first_numbers(call.inputs[i].view(), kMostStudied))) continue;
        noisy = function.inputs()->Get(i)->name()->str();
      }
    });
    const auto& methods = *model.variant().functions();
    for (int i = 0; i < std::ssize(methods); ++i) {
      if (std::ranges::count(calls_, i, &Call::method) != 0) continue;
      throw InputError(cat("expected a sample for the method '", methods[i]->name()->str(), "'"));
    }
    if (noisy.empty()) return;
    warn_(cat("the samples look like random noise, in the input '", noisy,
              "'. Real inputs have outliers that noise lacks, so their error may be far larger"));
  }

  SampleReader read_;
  std::function<void(const std::string&)> warn_;
  std::vector<Call> calls_;
};

}  // namespace

Samples samples_of(SampleReader read, std::function<void(const std::string&)> warn, int threads) {
  const auto calls = std::make_shared<Calls>(std::move(read), std::move(warn));
  return {[calls](Session& session) { return calls->run(session, SIZE_MAX); },
          [calls](Session& session) { return calls->run(session, kFewCalls); }, threads};
}

}  // namespace flambeau
