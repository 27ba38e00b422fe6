// Puts code and weights into a .flam file.
#pragma once

#include <future>

#include <span>

#include "abi/container.h"
#include "base/progress.h"
#include "base/target.h"
#include "codegen/vm/host_program.h"

namespace flambeau {

class ArtifactWriter {
 public:
  /// Each module is one function, and must be fused already.
  ArtifactWriter(std::span<const Module> modules, OutputFile& file, const std::string& precision,
                 Progress progress = {});

  /// `objects` are the contents of users' object files, to link with the kernels.
  KernelSet add_variant(const Target& target, const Scheduler& scheduler,
                        const std::vector<std::string>& objects = {});
  /// Writes the weights, running `prepare` for the ones that it computes.
  void add_weights();
  void add_asset(const std::string& name, std::string_view data);
  void set_generation(const stored::GenerationT& generation) {
    header_.generation = std::make_unique<stored::GenerationT>(generation);
  }
  void set_error(const stored::ErrorBudget& error) {
    header_.error = std::make_unique<stored::ErrorBudget>(error);
  }
  /// Completes the file. The writer may then be reused, with new variants over the same weights.
  void finish();

 private:
  class WeightSource;

  std::span<const Module> modules_;
  SharedValues shared_;
  ContainerWriter container_;
  stored::ArtifactT header_;
  Progress progress_;
  /// The code for `prepare` is compiled on another thread, while this thread schedules the kernels.
  std::future<std::shared_ptr<WeightSource>> source_;
};

}  // namespace flambeau
