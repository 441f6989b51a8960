// The ready operators among a host program's threads and under its memory limits.

#include <thread>

#include "support/matrix.hpp"
#include "support/process.hpp"
#include "tilewright/ops/grouped_matmul.hpp"
#include "tilewright/runtime/openmp_executor.hpp"

namespace {

std::atomic<int> allocations{0};
std::atomic<bool> memory_is_full{false};

}  // namespace

// The linker sends this program's calls of mmap and operator new here.
// NOLINTBEGIN(*-reserved-identifier,*-identifier-naming)
extern "C" {
decltype(mmap) __real_mmap;
void* __real__Znwm(std::size_t bytes);

void* __wrap_mmap(void* address, std::size_t bytes, int access, int flags, int file, off_t offset) {
  ++allocations;
  return memory_is_full ? MAP_FAILED : __real_mmap(address, bytes, access, flags, file, offset);
}

void* __wrap__Znwm(std::size_t bytes) {
  ++allocations;
  return __real__Znwm(bytes);
}
}
// NOLINTEND(*-reserved-identifier,*-identifier-naming)

namespace tilewright::test {
namespace {

class Host : public ::testing::Test {
 protected:
  Status multiply(const TestMatrix& out, Executor* executor = nullptr) const {
    return ops::matmul(a.array(), b.array(), out.array(),
                       {.execution = {.context = {executor}, .choice = {.pipeline = "preload"}}});
  }

  bool multiplies_right(Executor* executor = nullptr) const {
    const TestMatrix out(20, 300);
    return multiply(out, executor).ok() && is_product(out, a, b);
  }

  TestMatrix a = TestMatrix(20, 200).randomize(1);
  TestMatrix b = TestMatrix(200, 300, DType::f32, Form::columns).randomize(2);
};

TEST_F(Host, CallsFromSeveralThreadsAreRight) {
  std::atomic<int> right{0};
  std::vector<std::jthread> callers(6);
  for (std::jthread& caller : callers) {
    caller = std::jthread([&] {
      for (int call = 0; call < 5; ++call) right += multiplies_right() ? 1 : 0;
    });
  }
  callers.clear();
  EXPECT_EQ(right, 30);
}

TEST_F(Host, CallsInsideAParallelRegionAreRight) {
  OpenMpExecutor openmp;
  std::atomic<int> right{0};
#pragma omp parallel num_threads(3)
  right += multiplies_right() && multiplies_right(&openmp) ? 1 : 0;
  EXPECT_EQ(right, 3);
}

TEST_F(Host, CallsAfterAForkAreRight) {
  ThreadPool crowd(32);
  ASSERT_TRUE(multiplies_right() && multiplies_right(&crowd));
  EXPECT_TRUE(holds_in_child([&] { return multiplies_right() && multiplies_right(&crowd); }));
}

TEST_F(Host, ACallFromADestructorAtAThreadsEndIsRight) {
  bool right = false;
  const auto check = [&](bool* verdict) { *verdict = multiplies_right(); };
  std::thread([&] {
    // Made before the thread's workspace, and so destroyed after it.
    thread_local const std::unique_ptr<bool, decltype(check)> at_exit(&right, check);
    EXPECT_TRUE(multiplies_right());
  }).join();
  EXPECT_TRUE(right);
}

TEST_F(Host, ARepeatedCallAllocatesNothing) {
  const TestMatrix out(20, 300);
  const Result<ops::Weights> packed = ops::pack(b.array().transposed());
  const auto count_allocations = [&] {
    const int before = allocations;
    const bool ok =
        multiply(out).ok() &&
        ops::grouped_matmul(std::array{ops::MatrixProduct{a.array(), b.array(), out.array()}})
            .ok() &&
        ops::matmul(a.array(), b.array(), out.array(),
                    {.execution = {.choice = {"preload_async", "stream_k"}}})
            .ok() &&
        ops::linear(a.array(), *packed, out.array(), {.activation = ops::Activation::gelu}).ok();
    return ok ? allocations - before : -1;
  };
  const std::jthread without_a_workspace_yet([&] {
    EXPECT_GT(count_allocations(), 0);
    EXPECT_EQ(count_allocations(), 0);
  });
}

TEST_F(Host, ASmallProductAllocatesNothingEvenTheFirstTime) {
  ASSERT_TRUE(multiplies_right());  // The process learns its caches and CPUs.
  const TestMatrix out(8, 30, DType::bf16);
  const std::jthread without_a_workspace_yet([&] {
    const int before = allocations;
    EXPECT_TRUE(
        ops::matmul(a.matrix().slice_rows({0, 8}), b.matrix().slice_columns({0, 30}), out.array())
            .ok());
    EXPECT_EQ(allocations, before);
  });
}

TEST_F(Host, AFailedAllocationIsAnErrorAndTheLibraryStillWorks) {
  const TestMatrix out(20, 300);
  const std::jthread without_a_workspace_yet([&] {
    memory_is_full = true;
    const Status product = multiply(out);
    const Status packing = ops::pack(b.array()).status();
    memory_is_full = false;
    EXPECT_TRUE(fails_with(product, "bytes for the workspace", StatusCode::out_of_memory));
    EXPECT_TRUE(fails_with(packing, "bytes for packed weights", StatusCode::out_of_memory));
    EXPECT_EQ(out.written(), 0);
    EXPECT_TRUE(multiplies_right());
  });
}

TEST_F(Host, PackedWeightsAreOneCopyThatOutlivesItsSource) {
  const Result<ops::Weights> packed =
      ops::pack(TestMatrix(512, 1024, DType::bf16).randomize(3).array());
  EXPECT_LE(packed->bytes(), 512 * 1024 * 2 * 101 / 100);
  const TestMatrix source = TestMatrix(512, 1024, DType::bf16).randomize(3);
  const TestMatrix out(512, 1024);
  ASSERT_OK(packed->dequantize(out.matrix()));
  EXPECT_TRUE(matches(out, [&](Index i, Index j) { return Expected{source(i, j)}; }));
}

}  // namespace
}  // namespace tilewright::test
