#pragma once

#include "arrays.hpp"
#include "gil.hpp"
#include "tilewright/device/graph.hpp"

// What the bindings do while a tilewright.Graph records on this thread.

namespace tilewright::python {

/// Returns the graph that is recording on this thread, or null.
inline Graph* recording_graph() { return tilewright::detail::recording; }

/// Calls operators that a graph can record, and raises their error.
template <class Function>
void run_or_record(const Function& function) {
  check(recording_graph() != nullptr ? recording_graph()->all_or_none(function)
                                     : without_gil(function));
}

/// Copies between two views with as many elements, or records that.
void copy_integers(const IntegerView& from, const IntegerView& to);

/// Has the recording graph keep an array alive, and refuse to replay once it has moved or shrunk.
void watch(const Loan& loan);

/// Returns the recording graph's copy of some indices, which each replay reads anew from `object`.
const Indices& watch_indices(nb::handle object, std::string_view name);

}  // namespace tilewright::python
