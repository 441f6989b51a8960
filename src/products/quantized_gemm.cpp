#include "../planning/planning.hpp"
#include "../recording.hpp"
#include "any_gemm.hpp"
#include "tilewright/device/gemm.hpp"

namespace tilewright::ops::detail {
namespace {

using epilogue::Program;

/// Adds a Program's arrays, which are all i32, to integer sums without leaving the integers.
struct IntegerSum {
  static constexpr bool takes_integer_sums = true;
  static constexpr bool writes_integers = true;

  const Program& terms;

  Status status() const { return terms.status(); }
  static int products() { return 1; }
  bool is_identity() const { return terms.is_identity(); }
  void for_each_operand(const auto& visitor) const { terms.for_each_operand(visitor); }

  template <class Target>
  void apply(const epilogue::Tile& finished, const AnyOutput& output) const {
    // The integers' bits travel in vectors of f32. There are at most two terms: c and the bias.
    static constexpr f32 zero = 0;
    const auto term = [&](std::size_t i) {
      if (i < terms.operands().size())
        return tile::reader(terms.operands()[i].array.at<f32>(finished.place));
      return tile::reader(Matrix<const f32>(&zero, Layout(mode(1, 0), mode(1, 0))));
    };
    tile::generate<Target>(
        output.at<f32>(finished.place), [sums = finished.sums[0], first = term(0),
                                         second = term(1)](const auto& lanes) TILEWRIGHT_INLINE {
          return add_words(add_words(lanes.read(sums), first(lanes)), second(lanes));
        });
  }
};

template <class Function>
Status with_byte(DType dtype, const Function& function) {
  return dtype == DType::i8 ? function(i8{}) : function(u8{});
}

auto products(const QuantizedWeights& b, const QuantizedWeights* second_b) {
  return second_b != nullptr ? both(b, *second_b) : tilewright::detail::products_of(b);
}

}  // namespace

Status integer_gemm(const AnyArray& a, const AnyArray& b, const AnyArray* second_b,
                    const AnyOutput& out, const Program& program, const Execution& execution) {
  return with_byte(a.dtype(), [&]<class A>(A) {
    return with_byte(b.dtype(), [&]<class B>(B) {
      const Gemm<A, B, void> gemm(execution);
      if (out.dtype() == DType::i32)
        return run_or_record(gemm, a.as<A>(), b.as<B>(), out, IntegerSum{kept(program)});
      const auto operands = second_b != nullptr ? both(b.as<B>(), second_b->as<B>())
                                                : tilewright::detail::products_of(b.as<B>());
      return run_or_record(gemm, a.as<A>(), operands, out, program);
    });
  });
}

Status quantized_gemm(const Left& a, const QuantizedWeights& b, const QuantizedWeights* second_b,
                      const AnyOutput& out, const Program& program, const Execution& execution) {
  const Result<Execution> tuned = with_default_tuning(execution);
  TILEWRIGHT_TRY(tuned.status());
  return with_element(a.array.dtype(), [&]<class A>(A) {
    return run_or_record(Gemm<A, Quantized, void, Parts>(*tuned), a.as<A>(), products(b, second_b),
                         out, program);
  });
}

Status quantized_gemm(const QuantizedActivations& a, const QuantizedWeights& b,
                      const QuantizedWeights* second_b, const AnyOutput& out,
                      const Program& program, const Execution& execution) {
  return run_or_record(Gemm<Quantized, Quantized, void>(execution), a, products(b, second_b), out,
                       program);
}

}  // namespace tilewright::ops::detail
