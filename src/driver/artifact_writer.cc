#include "driver/artifact_writer.h"

#include "codegen/gpu.h"
#include "codegen/native.h"
#include "driver/pipeline.h"
#include "runtime/vm/session.h"
#include "schedule/schedule.h"

namespace flambeau {
namespace {

Function backward_slice(const Function& function, const ByValue<size_t>& producers,
                        const Value& result) {
  std::set<size_t> needed;
  for (Values pending{result}; !pending.empty();) {
    const auto found = producers.find(pending.back());
    pending.pop_back();
    if (found == producers.end() || !needed.insert(found->second).second) continue;
    pending = joined(std::move(pending), function.nodes[found->second].inputs);
  }
  return {{}, mapped(needed, [&](size_t i) { return function.nodes[i]; }), {result}};
}

}  // namespace

/// Gives the bytes of each weight. Each result of `prepare` is compiled for this machine as a
/// function of the stored constants, so only one is in memory at a time.
class ArtifactWriter::WeightSource {
 public:
  explicit WeightSource(std::span<const Module> modules) {
    for (const Module& module : modules) {
      add_constants(module);
      add_initialisers(module.prepare);
    }
    if (!initialisers_.empty()) compile_initialisers();
  }

  stored::Extent write(const Value& weight, ContainerWriter& container) {
    if (stored_.contains(weight)) {
      const stored::Extent extent = container.add(stored_.at(weight).view);
      stored_.at(weight).evict();
      return extent;
    }
    const int function = initialiser_of_.at(weight);
    const Values& operands = initialisers_[function].main.params;
    const auto inputs = mapped(operands, [&](const Value& constant) {
      return TensorView{const_cast<char*>(stored_.at(constant).view.data()), constant.dtype(),
                        mapped(constant.shape(), [](const Expr& size) { return size->value; })};
    });
    // Each weight gets a new session: a shared one would keep every slot at its peak size.
    const std::vector<OutputTensor> made = Session(model_).run(inputs, function);
    for (const Value& constant : operands) stored_.at(constant).evict();
    return container.add(made[0].bytes());
  }

 private:
  void add_constants(const Module& module) {
    for (const Constant& constant : module.constants) {
      if (constant.data.view.empty() && !constant.value.type().bytes().is(0)) {
        throw FormatError(cat("the constant '", constant.name,
                              "' has no data: text IR only holds small constants"));
      }
      stored_.emplace(constant.value, constant.data);
    }
  }

  void add_initialisers(const Function& prepare) {
    ByValue<size_t> producers;
    for (size_t i = 0; i < prepare.nodes.size(); ++i) {
      for (const Value& output : prepare.nodes[i].outputs) producers.emplace(output, i);
    }
    for (const Value& result : prepare.results) {
      Module initialiser{.main = backward_slice(prepare, producers, result), .outputs = {"weight"}};
      initialiser.main.params = free_values(initialiser.main);
      initialiser.parameters.resize(initialiser.main.params.size());
      initialiser_of_.emplace(result, initialisers_.size());
      initialisers_.push_back(fuse_initialiser(std::move(initialiser)));
    }
  }

  void compile_initialisers() {
    OutputFile file;
    ArtifactWriter writer(initialisers_, file, "");
    const Target host = host_target();
    writer.add_variant(host, [&](const Function& body) {
      Knobs usual;
      return cpu_schedule(body, host, usual);
    });
    writer.finish();
    model_ = std::make_shared<const Model>(file.map(), 0);
  }

  ByValue<Bytes> stored_;
  ByValue<int> initialiser_of_;
  std::vector<Module> initialisers_;
  std::shared_ptr<const Model> model_;
};

ArtifactWriter::ArtifactWriter(std::span<const Module> modules, OutputFile& file,
                               const std::string& precision, Progress progress)
    : modules_(modules), shared_(modules), container_(file), progress_(std::move(progress)) {
  const bool prepares = std::ranges::any_of(
      modules, [](const Module& module) { return !module.prepare.results.empty(); });
  source_ = std::async(prepares ? std::launch::async : std::launch::deferred,
                       [modules] { return std::make_shared<WeightSource>(modules); });
  header_.precision = precision;
  std::set<WeightNote> seen;
  ValueSet counted;
  for (const Module& module : modules) {
    for (const Constant& constant : module.constants) {
      if (counted.insert(constant.value).second) {
        header_.source_bytes += std::ssize(constant.data.view);
      }
    }
    for (const WeightNote& note : module.weight_notes) {
      if (!seen.insert(note).second) continue;
      stored::WeightNoteT& entry =
          *header_.weight_notes.emplace_back(std::make_unique<stored::WeightNoteT>());
      entry.name = note.name;
      entry.format = note.format;
      entry.reason = note.reason;
    }
  }
}

KernelSet ArtifactWriter::add_variant(const Target& target, const Scheduler& scheduler,
                                      const std::vector<std::string>& objects) {
  auto variant = std::make_unique<stored::VariantT>();
  KernelSet kernels;
  const Scheduler reporting = [&](const Function& body) {
    progress_("scheduling");
    return scheduler(body);
  };
  for (const Module& module : modules_) {
    variant->functions.push_back(assemble(module, shared_, reporting, kernels));
  }
  variant->target = target.name;
  variant->kernels = mapped(kernels.all(), [](const Kernel& kernel) { return kernel.name; });
  std::string library;
  if (target.is_gpu()) {
    progress_("generating code");
    variant->has_copier = target.backend == Backend::Cuda;
    for (const std::string& image : compile_for_gpu(kernels.all(), target)) {
      variant->images.push_back(container_.add(image));
    }
    if (!objects.empty()) library = compile_kernels({}, host_target(), objects);
  } else {
    library = compile_kernels(kernels.all(), target, objects, progress_);
  }
  variant->library = std::make_unique<stored::Extent>(container_.add(library));
  header_.variants.push_back(std::move(variant));
  return kernels;
}

void ArtifactWriter::add_weights() {
  const std::shared_ptr<WeightSource> source = source_.get();
  for (const Value& weight : shared_.weights) {
    progress_("writing weights", header_.weights.size(), shared_.weights.size());
    header_.weights.push_back(source->write(weight, container_));
  }
  for (const Value& state : shared_.states) {
    header_.states.push_back(static_cast<int>(position_of(shared_.weights, state)));
  }
}

void ArtifactWriter::add_asset(const std::string& name, std::string_view data) {
  stored::AssetT& asset = *header_.assets.emplace_back(std::make_unique<stored::AssetT>());
  asset.name = name;
  asset.data = std::make_unique<stored::Extent>(container_.add(data));
}

void ArtifactWriter::finish() {
  container_.finish(header_);
  header_.variants.clear();
}

}  // namespace flambeau
