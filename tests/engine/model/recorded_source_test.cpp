// Tests of sources that compute tensors or read them from files, and of the checks that a source
// belongs to a model.

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/equal.h>
#include <ATen/ops/zeros.h>

#include <towline/engine/file_source.hpp>
#include <towline/engine/model/recorded_source.hpp>
#include <towline/engine/offload/streamer.hpp>
#include <towline/engine/pool/node.hpp>
#include <towline/engine/reload/load_into.hpp>
#include <towline/storage/layout/safetensors.hpp>
#include <towline/storage/tensor/borrow.hpp>

#include "support/backend_test.hpp"
#include "support/scratch_folder.hpp"

namespace towline::test {
namespace {

at::Tensor counting(int64_t first) { return at::arange(first, first + 64).to(c10::kFloat); }

/// Returns a formula that multiplies the source's tensor `name` by three, and casts it to `double`.
std::shared_ptr<const Formula> tripled(const std::string& name) {
  const auto variable = [] { return at::empty({64}, at::TensorOptions(c10::kMeta)); };
  Formula formula{
      .inputs = {{variable(), {{{name}}}}}, .result = variable(), .dtype = c10::kDouble};
  formula.steps.push_back(
      {"aten::mul", "Scalar", {formula.inputs[0].variable, 3}, {formula.result}});
  return std::make_shared<const Formula>(std::move(formula));
}

TEST(RecordedSource, ComputedTensorsLieBetweenThoseThatAreReadFromFiles) {
  const ScratchFolder folder;
  save_safetensors(borrow({{"a", counting(0)}, {"b", counting(100)}, {"c", counting(200)}}),
                   folder.path());
  const RecordedSource source(std::make_shared<FileSource>(Checkpoint(folder.path())),
                              {{"renamed", {{{"c"}}}}}, {{"x", tripled("b")}, {"y", tripled("a")}});
  const auto doubles = [] { return at::zeros({64}, c10::kDouble); };
  const NamedTensors into{
      {"a", at::zeros({64})}, {"x", doubles()}, {"renamed", at::zeros({64})}, {"y", doubles()}};
  const Event gate;
  const Transfer cancelled = source.read(borrow(into), gate);
  const Transfer gated = source.read(borrow(into), gate);
  cancelled.cancel();
  EXPECT_EQ(cancelled.outcome().code(), Code::kCancelled);
  EXPECT_TRUE(at::equal(into[1].second, doubles()));
  gate.set();
  gated.wait();
  EXPECT_TRUE(at::equal(into[0].second, counting(0)));
  EXPECT_TRUE(at::equal(into[1].second, counting(100).mul(3).to(c10::kDouble)));
  EXPECT_TRUE(at::equal(into[2].second, counting(200)));
  EXPECT_TRUE(at::equal(into[3].second, counting(0).mul(3).to(c10::kDouble)));

  EXPECT_ERROR(source.read(borrow({{"x", at::zeros({64})}}), {}), MismatchError, "float64");
  EXPECT_ERROR(RecordedSource(source.base(), {}, {{"x", tripled("d")}}), NotFoundError,
               "no tensor 'd'");
}

TEST(SourceChecks, AModelThatIsFilledByNameDropsNoBlockAndKeepsNoFalseTie) {
  const PoolNode node(options_for("tcp"));
  const Pool pool(node.address(), options_for("tcp"));
  pool.publish("m", borrow({{"h.0.w", counting(0)},
                            {"h.1.w", counting(1)},
                            {"h.2.w", counting(0)},
                            {"head.w", counting(3)}}));
  const auto weights = pool.open("m");

  const ModelState shallow{{{"h.0.w", at::zeros({64})}, {"h.1.w", at::zeros({64})}}};
  EXPECT_ERROR(load_into(*weights, shallow), MismatchError, "'h.2.w', which the model would drop");
  EXPECT_ERROR(Streamer(shallow, {.source = weights, .blocks = {"h.0"}}), MismatchError, "'h.2.w'");
  load_into(*weights, shallow, {.strict = false});
  EXPECT_TRUE(at::equal(shallow.parameters[1].second, counting(1)));

  const at::Tensor tied = at::zeros({64});
  load_into(*weights, {{{"h.0.w", tied}, {"h.1.w", at::zeros({64})}, {"h.2.w", tied}}});
  EXPECT_TRUE(at::equal(tied, counting(0)));
  EXPECT_ERROR(load_into(*weights, {{{"h.0.w", tied}, {"h.1.w", tied}, {"h.2.w", tied}}}),
               MismatchError, "'h.0.w' and 'h.1.w' are tied in the model");
}

}  // namespace
}  // namespace towline::test
