// These tests emit a user's own compositions.

#include "device_arrays.hpp"
#include "pto_interpreter.hpp"
#include "support/matrix.hpp"
#include "tilewright/aicore.hpp"

namespace tilewright::aicore {
namespace {

template <class Composition>
Result<DeviceKernel> emit_with(const auto& epilogue_for) {
  return DeviceKernel::emit("mine", {32, 32, 32}, [=](Recording& call) {
    const auto [m, n, k] = call.shape;
    return Composition(call.options())
        .run(call.matrix<f16>(m, k), call.matrix<f16>(k, n), call.matrix<f32>(m, n),
             epilogue_for(call));
  });
}

using Composed =
    Gemm<f16, f16,
         f32>::with<pipeline::Preload>::with<schedule::StreamK<Swizzle<2>>>::with<arch::AtlasA2>;

TEST(EmittedComposition, AddsItsBiasOnTheCubeOrTheVectorCores) {
  const Result<DeviceKernel> kernel = emit_with<Composed>([](Recording& call) {
    return relu(acc + tilewright::load(call.matrix<f32>(1, call.shape.n)));
  });
  ASSERT_TRUE(kernel.ok()) << kernel.status().message();
  EXPECT_NE(kernel->text().find("tmatmul.bias"), std::string::npos);
  EXPECT_TRUE(test::fails_with(kernel->tiling({{8, 8, 8}, 4}).status(), "no such batch"));
  const GemmShape shape{75, 70, 100};
  const Result<DeviceLaunch> launch = kernel->tiling({shape, 1, 4});
  ASSERT_TRUE(launch.ok()) << launch.status().message();
  std::deque<test::TestMatrix> arrays;
  std::vector<std::span<std::byte>> memories;
  for (const DeviceArray& own : launch->arrays) {
    if (own.workspace_offset) continue;
    auto& array = arrays.emplace_back(1, own.bytes / element_bytes(own.dtype), own.dtype)
                      .randomize(static_cast<unsigned>(memories.size()));
    memories.emplace_back(static_cast<std::byte*>(array.array().data()), own.bytes);
  }
  ASSERT_EQ(memories.size(), 4U);
  const Status status = test::PtoInterpreter::run(kernel->text(), *launch, memories);
  ASSERT_TRUE(status.ok()) << status.message();
  EXPECT_EQ(test::first_wrong(*launch, memories, shape, 1,
                              [&](double sum, Index, Index, Index column) {
                                return std::max(sum + arrays[3](0, column), 0.0);
                              }),
            "");
}

TEST(EmittedComposition, CannotHaveASecondProduct) {
  const auto kernel = DeviceKernel::emit("mine", {32, 32, 32}, [](Recording& call) {
    const auto [m, n, k] = call.shape;
    return Composed(call.options())
        .run(call.matrix<f16>(m, k), both(call.matrix<f16>(k, n), call.matrix<f16>(k, n)),
             call.matrix<f32>(m, n), acc * acc2);
  });
  EXPECT_TRUE(test::fails_with(kernel.status(), "second product cannot be emitted"));
}

TEST(EmittedComposition, CannotHaveCpuCode) {
  const auto own = [](Recording&) { return map(acc, [](const auto& x) { return x * x; }); };
  EXPECT_TRUE(test::fails_with(emit_with<Composed>(own).status(), "tw::map"));
}

}  // namespace
}  // namespace tilewright::aicore
