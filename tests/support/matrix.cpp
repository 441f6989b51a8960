#include "support/matrix.hpp"

namespace tilewright::test {
namespace {

constexpr Index far = (Index{1} << 31) + 4096;

std::array<Index, 2> strides_of(Index rows, Index columns, Form form) {
  switch (form) {
    case Form::columns:
      return {1, rows};
    case Form::padded_rows:
      return {columns + 3, 1};
    case Form::scattered:
      return {2, 2 * rows + 1};
    case Form::reversed:
      return {-columns, -1};
    case Form::one_row:
      return {0, 1};
    case Form::one_column:
      return {1, 0};
    case Form::far_rows:
      return {far / std::max<Index>(rows - 1, 1) + columns, 1};
    case Form::far_columns:
      return {1, far / std::max<Index>(columns - 1, 1) + rows};
    default:
      return {columns, 1};
  }
}

Index span_of(Index rows, Index columns, Form form) {
  const auto [down, across] = strides_of(rows, columns, form);
  return rows * columns == 0 ? 0 : std::abs((rows - 1) * down + (columns - 1) * across) + 1;
}

double read(const AnyArray& array, Index offset) {
  return with_element(array.dtype(), [&]<class T>(T) {
    return read_element(static_cast<const T*>(array.data()) + offset);
  });
}

void write(const AnyOutput& array, Index offset, f32 value) {
  with_element(array.dtype(),
               [&]<class T>(T) { write_element(static_cast<T*>(array.data()) + offset, value); });
}

}  // namespace

TestMatrix::TestMatrix(Index rows, Index columns, DType dtype, Form form, Against against)
    : span_(span_of(rows, columns, form)),
      memory_(span_ * element_bytes(dtype) + (form == Form::unaligned ? 1 : 0), against) {
  const ArrayLayout layout(std::array{rows, columns}, strides_of(rows, columns, form));
  Index first_byte = form == Form::unaligned && against == Against::start ? 1 : 0;
  if (form == Form::reversed && span_ > 0) first_byte = (span_ - 1) * element_bytes(dtype);
  array_ = {memory_.data() + first_byte, dtype, layout};
  for_each_offset([&](Index offset) { write(array_, offset, nan); });
}

void TestMatrix::for_each_offset(const std::function<void(Index)>& function) const {
  const ArrayLayout& layout = array_.layout();
  if (span_ > far / 2) {
    for (Index i = 0; i < rows() * columns(); ++i)
      function(layout.matrix()(i / columns(), i % columns()));
    return;
  }
  const Index lowest = layout.stride(0) < 0 || layout.stride(1) < 0 ? 1 - span_ : 0;
  for (Index i = 0; i < span_; ++i) function(lowest + i);
}

TestMatrix TestMatrix::copy() const {
  return TestMatrix(rows(), columns(), array_.dtype()).fill([&](Index i, Index j) {
    return static_cast<f32>((*this)(i, j));
  });
}

TestMatrix TestMatrix::slice(Range rows, Range columns) const {
  TestMatrix part = *this;
  array_.visit({{}, rows, columns}, [&](const auto& view) { part.array_ = view; });
  return part;
}

TestMatrix TestMatrix::at(void* first) const {
  TestMatrix moved = *this;
  moved.array_ = {first, array_.dtype(), array_.layout()};
  return moved;
}

TestMatrix& TestMatrix::randomize(unsigned seed) {
  std::minstd_rand generator(seed * 7919 + 12345);
  return fill([&](Index, Index) { return std::uniform_real_distribution<f32>(-1, 1)(generator); });
}

TestMatrix& TestMatrix::fill(const std::function<f32(Index, Index)>& value) {
  for (Index row = 0; row < rows(); ++row) {
    for (Index column = 0; column < columns(); ++column) {
      write(array_, array_.layout().matrix()(row, column), value(row, column));
    }
  }
  return *this;
}

double TestMatrix::operator()(Index row, Index column) const {
  return read(array_, array_.layout().matrix()(row, column));
}

Index TestMatrix::written() const {
  Index count = 0;
  for_each_offset([&](Index offset) { count += std::isnan(read(array_, offset)) ? 0 : 1; });
  return count;
}

TestMatrix rounded_to_bf16(const TestMatrix& x) {
  return TestMatrix(x.rows(), x.columns(), DType::bf16).fill([&](Index i, Index j) {
    return static_cast<f32>(x(i, j));
  });
}

Expected product_at(const TestMatrix& a, const TestMatrix& b, Index row, Index column) {
  double sum = 0;
  double size = 0;
  for (Index k = 0; k < a.columns(); ++k) {
    const double term = a(row, k) * b(k, column);
    sum += term;
    size += std::abs(term);
  }
  return {sum, 0x1p-23 * std::sqrt(static_cast<double>(a.columns())) * size};
}

::testing::AssertionResult matches(const TestMatrix& out,
                                   const std::function<Expected(Index, Index)>& expected) {
  const DType dtype = out.array().dtype();
  const double half_unit = rounding_of(dtype);
  const double underflow = dtype == DType::f16 ? 0x1p-25 : 0;
  for (Index row = 0; row < out.rows(); ++row) {
    for (Index column = 0; column < out.columns(); ++column) {
      const auto [value, tolerance] = expected(row, column);
      const double allowed = tolerance + half_unit * (std::abs(value) + tolerance) + underflow;
      if (std::abs(out(row, column) - value) <= allowed) continue;
      return ::testing::AssertionFailure()
             << "element (" << row << ", " << column << ") is " << out(row, column) << ", not "
             << value << " ± " << allowed;
    }
  }
  if (out.written() == out.rows() * out.columns()) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "a gap between the elements was written";
}

::testing::AssertionResult is_product(const TestMatrix& out, const TestMatrix& a,
                                      const TestMatrix& b) {
  return matches(out, [&](Index row, Index column) { return product_at(a, b, row, column); });
}

::testing::AssertionResult fails_with(const Status& status, std::string_view words,
                                      StatusCode code) {
  if (status.code() == code && status.message().find(words) != std::string::npos) {
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure() << "the status is '" << status.message() << "'";
}

}  // namespace tilewright::test
