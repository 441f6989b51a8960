#include "any_gemm.hpp"

#include "tilewright/device/gemm.hpp"

namespace tilewright::ops::detail {
namespace {

template <Element B, class Operand>
Status run(const AnyArray& a, const Operand& b, const Operand* second_b, const AnyOutput& out,
           const epilogue::Program& program, const Execution& execution) {
  if (execution.schedule != "auto" && execution.schedule != "data_parallel") {
    return invalid_value("schedule is '", execution.schedule,
                         "'; it must be one of auto, data_parallel");
  }
  const Result<pipeline::Auto> pipeline = pipeline::Auto::parse(execution.pipeline);
  TILEWRIGHT_TRY(pipeline.status());

  const auto products =
      second_b != nullptr ? both(b, *second_b) : tilewright::detail::products_of(b);
  return with_element(a.dtype(), [&]<class A>(A) {
    return Gemm<A, B, void>({execution.context}, *pipeline).run(a.as<A>(), products, out, program);
  });
}

}  // namespace

Status any_gemm(const AnyArray& a, const AnyArray& b, const AnyArray* second_b,
                const AnyOutput& out, const epilogue::Program& program,
                const Execution& execution) {
  return with_element(b.dtype(), [&]<class B>(B) {
    if (second_b == nullptr)
      return run<B, Array<const B>>(a, b.as<B>(), nullptr, out, program, execution);
    const Array<const B> second = second_b->as<B>();
    return run<B>(a, b.as<B>(), &second, out, program, execution);
  });
}

Status any_gemm(const AnyArray& a, const Weights& b, const Weights* second_b, const AnyOutput& out,
                const epilogue::Program& program, const Execution& execution) {
  return b.visit([&]<class B>(const PackedWeights<B>& first) {
    const PackedWeights<B>* second = nullptr;
    if (second_b != nullptr) {
      second_b->visit([&]<class T>(const PackedWeights<T>& packed) {
        if constexpr (std::same_as<T, B>) second = &packed;
      });
    }
    return run<B>(a, first, second, out, program, execution);
  });
}

}  // namespace tilewright::ops::detail
