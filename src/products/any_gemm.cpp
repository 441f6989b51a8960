#include "any_gemm.hpp"

#include "../planning/planning.hpp"
#include "../recording.hpp"
#include "tilewright/device/gemm.hpp"
#include "tilewright/gemm/grouped.hpp"

namespace tilewright::ops::detail {
namespace {

using epilogue::Program;

template <Element B, class Operand>
Status run(const Left& a, const Operand& b, const Operand* second_b, const AnyOutput& out,
           const Program& program, const Execution& execution) {
  const Result<Execution> tuned = with_default_tuning(execution);
  TILEWRIGHT_TRY(tuned.status());
  const auto products =
      second_b != nullptr ? both(b, *second_b) : tilewright::detail::products_of(b);
  return with_element(a.array.dtype(), [&]<class A>(A) {
    return run_or_record(Gemm<A, B, void, Parts>(*tuned), a.as<A>(), products, out, program);
  });
}

/// Calls `function` with the GroupedGemm for these types.
template <class Function>
Status with_grouped_gemm(DType a, DType b, const Execution& execution, const Function& function) {
  const Result<Execution> tuned = with_default_tuning(execution);
  TILEWRIGHT_TRY(tuned.status());
  return with_element(a, [&]<class A>(A) {
    return with_element(
        b, [&]<class B>(B) { return function(GroupedGemm<A, B, void, Parts>(*tuned)); });
  });
}

}  // namespace

Status any_gemm(const Left& a, const AnyArray& b, const AnyArray* second_b, const AnyOutput& out,
                const Program& program, const Execution& execution) {
  return with_element(b.dtype(), [&]<class B>(B) {
    if (second_b == nullptr)
      return run<B, Array<const B>>(a, b.as<B>(), nullptr, out, program, execution);
    const Array<const B> second = second_b->as<B>();
    return run<B>(a, b.as<B>(), &second, out, program, execution);
  });
}

Status any_gemm(const Left& a, const Weights& b, const Weights* second_b, const AnyOutput& out,
                const Program& program, const Execution& execution) {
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

Status any_grouped_gemm(const AnyArray& a, const AnyArray& b, std::span<const Index> ends,
                        const AnyOutput& out, const Program& program, const Execution& execution) {
  const auto run = [&]<class A, class B>(const GroupedGemm<A, B, void, Parts>& gemm) {
    return b.layout().rank() == 3 ? gemm.run(a.as<A>(), b.as<B>(), out, RowGroups{ends}, program)
                                  : gemm.run(a.as<A>(), b.as<B>(), out, DepthGroups{ends}, program);
  };
  return with_grouped_gemm(a.dtype(), b.dtype(), execution, run);
}

Status any_grouped_gemm(std::span<const MatrixProduct> products, const Program& program,
                        const Execution& execution) {
  const auto run = [&]<class A, class B>(const GroupedGemm<A, B, void, Parts>& gemm) {
    return gemm.run(std::ssize(products), [&](Index number) {
      const MatrixProduct& product = products.data()[number];
      return Product<Array<const A>, Array<const B>, AnyOutput, const Program&>{
          product.a.as<A>(), product.b.as<B>(), product.out, program};
    });
  };
  return with_grouped_gemm(products.front().a.dtype(), products.front().b.dtype(), execution, run);
}

}  // namespace tilewright::ops::detail
