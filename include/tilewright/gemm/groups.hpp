#pragma once

#include "tilewright/device/gemm_arguments.hpp"

// The three ways to say what a GroupedGemm's groups are.

namespace tilewright {

/// Group g has the rows of `a` and `out` from `offs[g - 1]` to `offs[g]`, and matrix g of `b`.
/// Rows past the last end become zero. To the epilogue, the output is [groups, rows, columns].
struct RowGroups {
  std::span<const Index> offs;
};

/// Group g has the columns of `a` and the rows of `b` from `offs[g - 1]` to `offs[g]`, and matrix g
/// of `out`.
struct DepthGroups {
  std::span<const Index> offs;
};

/// One of a list of unrelated products of matrices, with the arguments that `Gemm::run` takes.
template <class Left, class Right, class Out, class E = epilogue::Accumulator<0>>
struct Product {
  Left a;
  Right b;  ///< For PackedWeights or QuantizedWeights, a `std::cref` of them.
  Out out;
  E epilogue{};
};

template <class Left, class Right, class Out>
Product(Left, Right, Out) -> Product<Left, Right, Out>;

template <class Left, class Right, class Out, class E>
Product(Left, Right, Out, E) -> Product<Left, Right, Out, E>;

namespace detail {

inline Status check_dimensions(std::string_view name, const ArrayLayout& layout,
                               std::optional<Index> groups) {
  if (layout.rank() == (groups ? 3 : 2) && layout.extent(2) == groups.value_or(1)) return {};
  if (!groups)
    return invalid_value(name, " has shape ", layout.shape_text(), "; it must be a matrix");
  return invalid_value(name, " has shape ", layout.shape_text(), "; it must be ", *groups,
                       " matrices, one for each of offs");
}

inline Range group_range(std::span<const Index> offs, Index group) {
  const Index begin = group > 0 ? offs.data()[group - 1] : 0;
  return {begin, offs.data()[group] - begin};
}

template <class T>
Array<T> matrix_at(const Array<T>& array, Index group, Range rows, Range columns) {
  const auto part = [&]<class U>(U) {
    return Array<T>(array.template at<U>({{group}, rows, columns}));
  };
  if constexpr (std::is_void_v<T>) {
    return with_number(array.dtype(), part);
  } else {
    return part(T{});
  }
}

template <class Call>
Status check_groups(const Call& whole, const RowGroups& groups, Reductions reductions) {
  TILEWRIGHT_TRY(check_dimensions("a", whole.a.layout(), std::nullopt));
  TILEWRIGHT_TRY(check_dimensions("b", whole.b[0].layout(), std::ssize(groups.offs)));
  TILEWRIGHT_TRY(check_dimensions("out", whole.out.layout(), std::nullopt));
  TILEWRIGHT_TRY(whole.check(reductions, std::ssize(groups.offs)));
  return check_rising("offs", groups.offs, whole.a.rows(), "rows of a");
}

template <class Call>
Status check_groups(const Call& whole, const DepthGroups& groups, Reductions reductions) {
  if (whole.prologue)
    return invalid_value("a has a prologue; groups along K must have none, as they cut its rows");
  TILEWRIGHT_TRY(check_dimensions("a", whole.a.layout(), std::nullopt));
  TILEWRIGHT_TRY(check_dimensions("b", whole.b[0].layout(), std::nullopt));
  TILEWRIGHT_TRY(check_dimensions("out", whole.out.layout(), std::ssize(groups.offs)));
  TILEWRIGHT_TRY(whole.check(reductions));
  return check_rising("offs", groups.offs, whole.a.columns(), "columns of a");
}

/// The arguments of one group.
template <class Call, class Groups>
Call group_of(Call call, const Groups& groups, Index group) {
  constexpr bool by_rows = std::same_as<Groups, RowGroups>;
  const Range own = group_range(groups.offs, group);
  const Range rows = by_rows ? own : Range{0, call.a.rows()};
  const Range depth = by_rows ? Range{0, call.a.columns()} : own;
  call.a = matrix_at(call.a, 0, rows, depth);
  for (auto& b : std::span(call.b.sources).first(static_cast<std::size_t>(call.b.count))) {
    b = matrix_at(b, group, depth, {0, b.columns()});
  }
  call.origin = {group, rows.begin};
  return call;
}

inline void zero_rows(const AnyOutput& out, Range rows) {
  out.visit_numbers({{}, rows, {0, out.columns()}}, [](const auto& matrix) {
    for (Index row = 0; row < matrix.rows(); ++row) {
      for (Index column = 0; column < matrix.columns(); ++column) {
        write_element(matrix.address(row, column), 0);
      }
    }
  });
}

/// Checks that no product writes memory that another uses. `visit(group, f)` calls f with that
/// group's arguments.
template <class Visit>
Status check_products_disjoint(Index count, const Visit& visit, std::span<Range> written) {
  for (Index group = 0; group < count; ++group) {
    Range& all = written.data()[group] = {};
    visit(group, [&](const auto& call) {
      call.for_each_array([&](const epilogue::Operand& operand) {
        if (operand.written && !operand.array.layout().empty())
          all = hull(all, address_span(operand.array));
      });
    });
  }

  Status status;
  const auto check = [&](Index writer, Index reader, const epilogue::Operand& read) {
    visit(writer, [&](const auto& call) {
      call.for_each_array([&](const epilogue::Operand& own) {
        if (!status.ok() || !own.written || !may_overlap(own.array, read.array)) return;
        status = invalid_value(own.name, " of product ", writer, " overlaps ", read.name,
                               " of product ", reader, "; they must be in separate memory");
      });
    });
  };
  for (Index reader = 0; reader < count && status.ok(); ++reader) {
    visit(reader, [&](const auto& call) {
      call.for_each_array([&](const epilogue::Operand& read) {
        const Range span = address_span(read.array);
        for (Index writer = 0; writer < count; ++writer) {
          if (writer != reader && intersection(written.data()[writer], span).size > 0) {
            check(writer, reader, read);
          }
        }
      });
    });
  }
  return status;
}

}  // namespace detail
}  // namespace tilewright
