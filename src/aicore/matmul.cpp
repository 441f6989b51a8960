#include "../products/product_call.hpp"
#include "tilewright/aicore/device/backend.hpp"
#include "tilewright/device/gemm.hpp"
#include "timed_product.hpp"

namespace tilewright::ops::aicore {
namespace {

/// Runs the product for operands of type T. The options carry the chip's parameters, so one tag
/// serves for every chip.
template <class T>
Result<Run> run_as(const ops::detail::ProductCall& call, const AnyArray& b,
                   const Settings& settings) {
  const Result<tilewright::aicore::Chip> chip = tilewright::aicore::find_chip(settings.chip);
  TILEWRIGHT_TRY(chip.status());
  Report report;
  Settings own = settings;
  own.on_chip.chip = settings.on_chip.chip.value_or(*chip);
  own.on_chip.report = &report;

  const typename Gemm<T, T, void>::template with<detail::Schedules>::template with<arch::AtlasA2>
      gemm({.choice = own.choice, .on_chip = &own.on_chip});
  const Result<GemmPlan> plan = gemm.plan(call.a.as<T>(), b.as<T>(), call.out, call.program);
  TILEWRIGHT_TRY(plan.status());
  /// A plan does not hold the tiling, so an empty product of the same depth is planned to get it.
  own.choice = plan->choice();
  own.epilogue = nullptr;
  Result<Run> run = detail::resolve({{0, 0, b.rows()}, dtype_of<T>}, own);
  TILEWRIGHT_TRY(run.status());
  TILEWRIGHT_TRY(gemm.execute(*plan, call.a.as<T>(), b.as<T>(), call.out, call.program));
  run->report = std::move(report);
  return run;
}

}  // namespace

Result<Run> matmul(const AnyArray& a, const AnyArray& b, const AnyOutput& out,
                   const Settings& settings) {
  const Result<ArrayLayout> shape = matmul_shape(a.layout(), b.layout());
  TILEWRIGHT_TRY(shape.status());
  if (a.dtype() != b.dtype())
    return invalid_type("a is ", name_of(a.dtype()), " and b is ", name_of(b.dtype()),
                        "; on a chip they must have one type");
  TILEWRIGHT_TRY(detail::check_types(a.dtype(), out.dtype(), settings));

  ops::detail::ProductCall call(a, out);
  if (settings.epilogue != nullptr) call.program.then(*settings.epilogue);
  TILEWRIGHT_TRY(call.check(*shape));
  const bool b_is_vector = b.layout().rank() == 1;
  if (b_is_vector) call.restore_axis(0);
  if (a.layout().rank() == 1) call.restore_axis(1);
  const AnyArray right = b_is_vector ? b.with_layout(b.layout().with_axis(0)) : b;
  if (a.dtype() == DType::i8) return run_as<i8>(call, right, settings);
  return with_element(a.dtype(), [&]<class T>(T) { return run_as<T>(call, right, settings); });
}

}  // namespace tilewright::ops::aicore
