// Faults that are planted in a schedule, and that verification must find.
#include "tools/bisect/bisect.h"

#include "driver/artifact_writer.h"
#include "schedule/schedule.h"
#include "support.h"

namespace flambeau {
namespace {

using testing::HasSubstr;

Module layers() {
  Module module = parse_module(R"(
    input "x" %x: f32[8, 8]
    main {
      %a = map(%x) {shape = [8, 8], body = sin(a0[i0, i1])}
      %b = softmax(%a) {axis = 1}
      %c = matmul(%b, %x)
      %d = map(%c) {shape = [8, 8], body = a0[i0, i1] + 1}
      %e = matmul(%d, %x)
      %f = softmax(%e) {axis = 1}
      return (%f)
    })");
  int line = 0;
  for (Node& node : module.main.nodes) {
    ++line;
    node.origin =
        std::make_shared<const Origin>(Origin{"", cat("layers.", line), cat("model.py:", line)});
  }
  return module;
}

/// `plant` changes the body of each kernel just before it is scheduled.
std::optional<Difference> verify_with(const std::function<void(Function&)>& plant) {
  std::vector<float> x(64);
  for (size_t i = 0; i < x.size(); ++i) x[i] = std::cos(static_cast<float>(i * i));
  Verification how{{}, [&](Session& session) { return session.run({{view_of(x, {8, 8})}}); }};
  how.compiler = [&](Module module, const CompileOptions& options, OutputFile& file) {
    module = optimise(std::move(module), options);
    ArtifactWriter writer({&module, 1}, file, options.precision.policy);
    writer.add_variant(options.targets[0], [&](Function body) {
      Knobs usual;
      plant(body);
      return cpu_schedule(body, options.targets[0], usual);
    });
    writer.add_weights();
    writer.finish();
  };
  return first_difference(layers(), how);
}

TEST(Verify, FindsNothingInARightBuild) {
  EXPECT_FALSE(verify_with([](Function&) {}));
}

TEST(Verify, NamesTheFirstValueOfAWrongSchedule) {
  const auto found = verify_with([](Function& body) {
    for (Node& node : body.nodes) {
      if (auto* softmax = std::get_if<Softmax>(&node.op)) softmax->axis = 1 - softmax->axis;
    }
  });
  EXPECT_THAT(describe(found.value_or(Difference())),
              testing::AllOf(HasSubstr("model.py:2: the first value that differs"),
                             HasSubstr("(in layers.2)"), HasSubstr("a schedule is at fault")));
}

// Looking at the product's own result would take the epilogue out of its kernel.
TEST(Verify, FindsAFaultThatOnlyShowsWhenFused) {
  const auto found = verify_with([](Function& body) {
    auto* map = std::get_if<Map>(&body.nodes.back().op);
    const bool is_epilogue =
        map != nullptr && map->body.kind() == Kind::Add && body.nodes.size() > 1;
    if (is_epilogue) map->body = map->body + 1;
  });
  EXPECT_EQ(found.value_or(Difference()).origin.location, "model.py:4");
}

}  // namespace
}  // namespace flambeau
