#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <functional>
#include <limits>
#include <random>
#include <vector>

#include "support/memory.hpp"
#include "tilewright/core/array.hpp"
#include "tilewright/core/status.hpp"

#define EXPECT_OK(...) EXPECT_EQ((__VA_ARGS__).message(), "")
#define ASSERT_OK(...) ASSERT_EQ((__VA_ARGS__).message(), "")

namespace tilewright::test {

inline constexpr std::array all_dtypes{DType::f32, DType::f16, DType::bf16};
inline constexpr f32 nan = std::numeric_limits<f32>::quiet_NaN();
inline constexpr f32 infinity = std::numeric_limits<f32>::infinity();

enum class Form : std::uint8_t {
  rows,
  columns,
  padded_rows,
  scattered,
  reversed,
  unaligned,
  one_row,  ///< Broadcast.
  one_column,
  far_rows,  ///< The last is over 2³¹ elements from the first. The gaps are never touched.
  far_columns,
};

/// Those that suit any matrix.
inline constexpr std::array all_forms{Form::rows,      Form::columns,  Form::padded_rows,
                                      Form::scattered, Form::reversed, Form::unaligned};

/// A matrix of any type and form, against a guard page. It begins as NaN, gaps and all. Copies
/// share their elements.
class TestMatrix {
 public:
  TestMatrix(Index rows, Index columns, DType dtype = DType::f32, Form form = Form::rows,
             Against against = Against::end);

  /// Uniform from -1 to 1.
  TestMatrix& randomize(unsigned seed);
  TestMatrix& fill(const std::function<f32(Index, Index)>& value);

  /// With the same type and values, by rows.
  TestMatrix copy() const;

  /// A view, whose `written` may not be asked.
  TestMatrix slice(Range rows, Range columns) const;

  /// Likewise.
  TestMatrix transposed() const {
    TestMatrix turned = *this;
    turned.array_ = array_.transposed();
    return turned;
  }

  /// The same layout over other memory, for a call that must be refused.
  TestMatrix at(void* first) const;

  double operator()(Index row, Index column) const;
  Index rows() const { return array_.rows(); }
  Index columns() const { return array_.columns(); }

  const AnyOutput& array() const { return array_; }

  template <Element T = f32>
  Matrix<T> matrix() const {
    return array_.at<T>({{}, {0, rows()}, {0, columns()}});
  }

  /// How many values in its memory are not NaN, the gaps between its elements included.
  Index written() const;

 private:
  /// Calls `function` with the offset of each value in its memory.
  void for_each_offset(const std::function<void(Index)>& function) const;

  Index span_;
  GuardedMemory memory_;
  AnyOutput array_;
};

/// The largest share of a value that rounding it to this type takes.
constexpr double rounding_of(DType dtype) {
  return dtype == DType::f32 ? 0x1p-24 : dtype == DType::f16 ? 0x1p-11 : 0x1p-8;
}

TestMatrix rounded_to_bf16(const TestMatrix& x);

/// A value in float64, and how far a right answer may be from it.
struct Expected {
  double value = 0;
  double tolerance = 0;
};

/// One element of a × b. The tolerance is the probable bound on the error of an f32 sum.
Expected product_at(const TestMatrix& a, const TestMatrix& b, Index row, Index column);

/// Whether each element is as expected, after rounding to `out`'s type, and no gap was written.
::testing::AssertionResult matches(const TestMatrix& out,
                                   const std::function<Expected(Index, Index)>& expected);

::testing::AssertionResult is_product(const TestMatrix& out, const TestMatrix& a,
                                      const TestMatrix& b);

/// Whether `status` is a failure whose message has `words`.
::testing::AssertionResult fails_with(const Status& status, std::string_view words,
                                      StatusCode code = StatusCode::invalid_value);

}  // namespace tilewright::test
