#pragma once

#include "tilewright/attention/call.hpp"
#include "tilewright/device/call_facts.hpp"

// What the trace says of a call of attention.

namespace tilewright::attention::detail {

using tilewright::detail::real;

/// The memory that an array has, with each broadcast element counted once.
inline double distinct_bytes(const AnyArray& array) {
  double bytes = real(element_bytes(array.dtype()));
  for (int axis = 0; axis < array.layout().rank(); ++axis)
    bytes *= array.layout().stride(axis) != 0 ? real(array.layout().extent(axis)) : 1;
  return bytes;
}

/// Fills in the facts of a call. The operations are those within the window; the workers count how
/// many of them a mask leaves.
inline void describe(const Call& call, tilewright::detail::CallFacts& facts) {
  const AnyArray& keys = call.keys.values;
  const AnyArray& values = call.values.values;
  facts.shape = {0, 0, call.queries.columns()};
  facts.matrices = call.heads();
  facts.a = name_of(call.queries.dtype());
  facts.b = name_of(keys.dtype());
  facts.is_counted = true;
  if (call.queries.dtype() == DType::bf16 && keys.dtype() == DType::bf16)
    facts.multiplied = DType::bf16;

  double scores = 0;
  double key_rows = 0;
  for (const Sequence& sequence : call.sequences) {
    Range read;
    for (Index query = 0; query < sequence.queries.size; ++query) {
      const Range seen = call.window.keys(sequence.position(query, call.align), sequence.keys.size);
      scores += real(seen.size * call.heads());
      read = hull(read, seen);
    }
    facts.shape.m += sequence.queries.size;
    facts.shape.n = std::max(facts.shape.n, sequence.keys.size);
    key_rows += real(read.size * call.key_heads());
  }

  // Sequences may share their keys, and the values may be a view of the keys.
  const auto bytes_read = [&](const AnyArray& array) {
    return std::min(key_rows * real(array.columns() * element_bytes(array.dtype())),
                    distinct_bytes(array));
  };
  const double sizes = real(call.queries.columns() + call.out.columns());
  facts.operations = 2 * sizes * scores;
  facts.bytes = bytes_read(keys) + (values.data() == keys.data() ? 0 : bytes_read(values)) +
                sizes * real(facts.shape.m * call.heads() * element_bytes(call.queries.dtype()));
}

}  // namespace tilewright::attention::detail
