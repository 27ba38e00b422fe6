// Drives LLVM's optimiser and back end, and lld.
#include "codegen/native.h"

#include <lld/Common/Driver.h>
#include <llvm-c/Target.h>
#include <llvm-c/Transforms/PassBuilder.h>
#include <llvm/IR/DiagnosticInfo.h>
#include <llvm/IR/DiagnosticPrinter.h>
#include <llvm/IR/InstIterator.h>
#include <llvm/IR/LegacyPassManager.h>
#include <llvm/IR/Module.h>
#include <llvm/IR/Verifier.h>
#include <llvm/MC/TargetRegistry.h>
#include <llvm/Support/CommandLine.h>
#include <llvm/Support/ErrorHandling.h>
#include <llvm/Target/TargetMachine.h>

#include <future>
#include <list>
#include <mutex>

#include "base/containers.h"
#include "base/error.h"
#include "base/file.h"
#include "base/resources.h"
#include "codegen/llvm/emit.h"

LLD_HAS_DRIVER(elf)

namespace flambeau {
namespace {

// The schedules have done the tiling and vectorising, so what is left is to keep values in
// registers and to hoist index arithmetic. The standard pipelines take several times as long.
constexpr const char* kPasses =
    "function(sroa,early-cse<memssa>,instcombine<no-verify-fixpoint>,simplifycfg,reassociate,"
    "loop-mssa(licm,loop-deletion),early-cse<memssa>,instcombine<no-verify-fixpoint>,"
    "simplifycfg,loop-mssa(licm),adce)";

/// LLVM's loop strength reduction rebuilds each address from its parts, and does not hoist a
/// division by a variable. A division outside every loop could thus end up in the innermost one. A
/// `freeze` prevents that, since strength reduction does not look through it.
void freeze_divisions(llvm::Function& function) {
  for (llvm::Instruction& division : llvm::make_early_inc_range(llvm::instructions(function))) {
    if (!division.isIntDivRem() || llvm::isa<llvm::Constant>(division.getOperand(1))) continue;
    auto* frozen = new llvm::FreezeInst(&division, "", std::next(division.getIterator()));
    division.replaceUsesWithIf(frozen, [&](llvm::Use& use) { return use.getUser() != frozen; });
  }
}

/// The back end selects instructions one basic block at a time. It recognises a widening multiply
/// only if the operands are extended in the same block, and not before the loop.
void sink_extensions(llvm::Function& function) {
  for (llvm::Instruction& product : llvm::instructions(function)) {
    if (product.getOpcode() != llvm::Instruction::Mul || !product.getType()->isVectorTy()) continue;
    for (llvm::Use& factor : product.operands()) {
      const auto* extension = llvm::dyn_cast<llvm::SExtInst>(factor.get());
      if (extension == nullptr || extension->getParent() == product.getParent()) continue;
      llvm::Instruction* copy = extension->clone();
      copy->insertBefore(product.getIterator());
      factor.set(copy);
    }
  }
}

/// LLVM ends the process on an error, unless its handler does not return.
[[noreturn]] void throw_llvm_error(const std::string& reason) {
  throw Error(cat("LLVM cannot compile the kernels: ", reason, "; please report it"));
}

/// One LLVM module of kernels.
class Unit {
 public:
  /// Gives what `finish` makes of the optimised kernels.
  static std::string compile(const std::vector<const Kernel*>& kernels, const Target& target,
                             const std::function<std::string(Unit&)>& finish) {
    // An error unwinds through LLVM, which has no clean-up for it. The unit is then half changed
    // and not safe to destroy, so only success frees it.
    auto* unit = new Unit(target);
    unit->add(kernels, target);
    std::string result = finish(*unit);
    delete unit;
    return result;
  }

  std::string listing() const {
    std::string text;
    llvm::raw_string_ostream(text) << module_;
    return text;
  }

  void add_assembly(const std::string& text) { module_.appendModuleInlineAsm(text); }

  std::string generate(llvm::CodeGenFileType type) {
    invariant(!machine_->addPassesToEmitFile(back_end_, stream_, nullptr, type));
    back_end_.run(module_);
    return std::string(output_);
  }

 private:
  explicit Unit(const Target& target) : machine_(make_machine(target)) {
    context_.setDiagnosticHandlerCallBack([](const llvm::DiagnosticInfo* info, void*) {
      if (info->getSeverity() != llvm::DS_Error) return;
      std::string text;
      llvm::raw_string_ostream out(text);
      llvm::DiagnosticPrinterRawOStream printer(out);
      info->print(printer);
      throw_llvm_error(text);
    });
  }

  void add(const std::vector<const Kernel*>& kernels, const Target& target) {
    module_.setTargetTriple(machine_->getTargetTriple());
    module_.setDataLayout(machine_->createDataLayout());
    for (const Kernel* kernel : kernels) emit_kernel(module_, *kernel, target);
    for (llvm::Function& function : module_) {
      if (!function.isDeclaration()) {
        function.addFnAttr("prefer-vector-width", cat(8 * target.vector_bytes));
      }
    }
    std::string faults;
    llvm::raw_string_ostream out(faults);
    if (llvm::verifyModule(module_, &out)) throw Error("internal error: bad LLVM IR: " + faults);
    LLVMPassBuilderOptionsRef options = LLVMCreatePassBuilderOptions();
    LLVMErrorRef error =
        LLVMRunPasses(llvm::wrap(&module_), kPasses,
                      reinterpret_cast<LLVMTargetMachineRef>(machine_.get()), options);
    LLVMDisposePassBuilderOptions(options);
    invariant(error == nullptr);
    for (llvm::Function& function : module_) {
      freeze_divisions(function);
      sink_extensions(function);
    }
  }

  static std::unique_ptr<llvm::TargetMachine> make_machine(const Target& target) {
    static std::once_flag once;
    std::call_once(once, [] {
      llvm::install_fatal_error_handler(
          [](void*, const char* reason, bool) { throw_llvm_error(reason); });
      llvm::install_bad_alloc_error_handler(
          [](void*, const char*, bool) { throw std::bad_alloc(); });
      LLVMInitializeX86TargetInfo();
      LLVMInitializeX86Target();
      LLVMInitializeX86TargetMC();
      LLVMInitializeX86AsmPrinter();
      LLVMInitializeX86AsmParser();
      LLVMInitializeAArch64TargetInfo();
      LLVMInitializeAArch64Target();
      LLVMInitializeAArch64TargetMC();
      LLVMInitializeAArch64AsmPrinter();
      LLVMInitializeAArch64AsmParser();
      // Turns off the machine combiner, which reassociates chains of integer additions, and so
      // spills the microkernel's sums.
      llvm::cl::getRegisteredOptions().lookup("x86-machine-combiner")->addOccurrence(0, "", "0");
    });
    const llvm::Triple triple(cat(target.is_arm() ? "aarch64" : "x86_64", "-unknown-linux-gnu"));
    std::string error;
    const llvm::Target* backend = llvm::TargetRegistry::lookupTarget(triple, error);
    require(backend != nullptr, error);
    llvm::TargetOptions options;
    options.AllowFPOpFusion = llvm::FPOpFusion::Strict;  // Loop IR says where an FMA is allowed.
    // Gathers and scatters are microcoded, and slower than plain loads and stores on most
    // processors.
    const std::string features =
        (target.is_arm() ? "" : "+prefer-no-gather,+prefer-no-scatter,") + target.features;
    return std::unique_ptr<llvm::TargetMachine>(backend->createTargetMachine(
        triple, target.processor, features, options, llvm::Reloc::PIC_));
  }

  std::unique_ptr<llvm::TargetMachine> machine_;
  llvm::LLVMContext context_;
  llvm::Module module_{"kernels", context_};
  llvm::SmallString<0> output_;
  llvm::raw_svector_ostream stream_{output_};
  llvm::legacy::PassManager back_end_;
};

std::string link(const std::vector<std::string>& objects) {
  std::vector<std::string> args{"ld.lld",      "-shared", "-Bsymbolic",
                                "--threads=1", "-z",      "noexecstack"};
  std::list<OutputFile> inputs;
  for (const std::string& object : objects) {
    inputs.emplace_back().append(object);
    args.push_back(inputs.back().handle_path());
  }
  const char* folder = std::getenv("TMPDIR");
  // lld can write its output only to a named, regular file.
  const TemporaryFile library(folder == nullptr ? "/tmp" : folder, ".so");
  args.insert(args.end(), {"-o", library.path()});
  std::string messages;
  llvm::raw_string_ostream out(messages);
  static std::mutex mutex;  // lld keeps global state.
  const std::scoped_lock lock(mutex);
  const auto argv = mapped(args, [](const std::string& arg) { return arg.c_str(); });
  const lld::Result result = lld::lldMain(argv, out, out, {{lld::Gnu, &lld::elf::link}});
  require(result.retCode == 0, "cannot link the kernels: ", messages);
  return std::string(map_file(library.path()).view);
}

/// Every `step`th kernel from `first` on.
std::vector<const Kernel*> share(std::span<const Kernel> kernels, size_t first = 0,
                                 size_t step = 1) {
  std::vector<const Kernel*> chosen;
  for (size_t i = first; i < kernels.size(); i += step) chosen.push_back(&kernels[i]);
  return chosen;
}

}  // namespace

std::string compile_kernels(std::span<const Kernel> kernels, const Target& target,
                            const std::vector<std::string>& others, const Progress& progress) {
  // The division into units does not depend on the machine, so neither does the artifact.
  constexpr size_t kKernelsInUnit = 4;
  std::vector<std::string> objects(kernels.size() / kKernelsInUnit + 1);
  std::atomic<size_t> next = 0;
  const auto work = [&](const Progress& told) {
    for (size_t i = next++; i < objects.size(); i = next++) {
      told("generating code", i, objects.size());
      objects[i] = Unit::compile(share(kernels, i, objects.size()), target, [](Unit& unit) {
        return unit.generate(llvm::CodeGenFileType::ObjectFile);
      });
    }
  };
  std::vector<std::future<void>> helpers;
  while (helpers.size() + 1 < std::min<size_t>(usable_processors(), objects.size())) {
    helpers.push_back(std::async(std::launch::async, work, Progress()));
  }
  try {
    work(progress);
  } catch (...) {
    next = objects.size();  // Stops the helpers early, since unwinding waits for them.
    throw;
  }
  for (std::future<void>& helper : helpers) helper.get();
  return link(joined(std::move(objects), others));
}

std::string assemble_text(const std::string& text, const Target& target) {
  return Unit::compile({}, target, [&](Unit& unit) {
    unit.add_assembly(text);
    return unit.generate(llvm::CodeGenFileType::ObjectFile);
  });
}

std::string llvm_listing(std::span<const Kernel> kernels, const Target& target) {
  return Unit::compile(share(kernels), target, &Unit::listing);
}

std::string assembly_listing(std::span<const Kernel> kernels, const Target& target) {
  return Unit::compile(share(kernels), target, [](Unit& unit) {
    return unit.generate(llvm::CodeGenFileType::AssemblyFile);
  });
}

}  // namespace flambeau
