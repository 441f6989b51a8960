// tilewright.Graph: a graph, and the Python objects whose memory it uses.

#include "graph.hpp"

#include <nanobind/stl/vector.h>

#include <deque>

#include "module.hpp"

namespace tilewright::python {
namespace {

using namespace nb::literals;

struct WatchedArray {
  Loan loan;
  Range allocation;

  void check_unchanged() const {
    if (loan.array.view.layout().empty()) return;
    const AnyOutput now = borrow(loan.object, loan.name, loan.access, loan.kinds).view;
    const AnyOutput& then = loan.array.view;
    const Range own = allocation_of(loan.object);
    if (tilewright::detail::same_shape(now.layout(), then.layout()) &&
        tilewright::detail::same_elements(now, then) && own.begin == allocation.begin &&
        own.size >= allocation.size)
      return;
    raise(invalid_value(loan.name, " has been resized, reshaped or freed since it was recorded"));
  }
};

/// The operators read a copy, so that no other thread can change an index after its check.
struct WatchedIndices {
  nb::object object;
  std::string name;
  Range allocation;
  Indices copy;

  void update() {
    const Range own = allocation_of(object);
    if (own.begin != allocation.begin || own.size < allocation.size)
      raise(invalid_value(name, " has been resized or freed since it was recorded"));
    const Indices now = read_indices(object, name);
    if (!now.shape.equal(copy.shape)) {
      raise(invalid_value(name, " has shape ", text_of(now.shape), "; it had ", text_of(copy.shape),
                          " when it was recorded"));
    }
    std::ranges::copy(now.values, copy.values.begin());
  }
};

class PythonGraph {
 public:
  static inline thread_local PythonGraph* recording = nullptr;

  static nb::object enter(const nb::object& self) {
    auto& own = nb::cast<PythonGraph&>(self);
    own.check_idle();
    check(own.graph_.begin());
    own.begun_ = {own.arrays_.size(), own.indices_.size()};
    own.self_ = self;
    recording = &own;
    return self;
  }

  void exit(nb::handle error, nb::handle /*value*/, nb::handle /*traceback*/) {
    if (recording != this) raise(invalid_value("the graph is not recording on this thread"));
    recording = nullptr;
    const nb::object self = std::move(self_);
    const Status status = graph_.end(error.is_none());
    if (!error.is_none() || !status.ok()) {
      arrays_.resize(begun_.first);
      indices_.resize(begun_.second);
    }
    check(status);
  }

  template <bool ChecksArrays>
  void replay() {
    check_idle();
    is_replaying_ = true;
    const tilewright::detail::ScopeExit end([&] { is_replaying_ = false; });
    for (WatchedIndices& indices : indices_) indices.update();
    if constexpr (ChecksArrays) {
      for (const WatchedArray& array : arrays_) array.check_unchanged();
    }
    check(without_gil([&] { return graph_.replay(); }));
  }

  GraphCounts counts() {
    check_idle();
    return unwrap(graph_.counts());
  }

  void watch(const Loan& loan) {
    const auto is_same = [&](const WatchedArray& own) {
      return own.loan.object.is(loan.object) && own.loan.access == loan.access &&
             own.loan.array.view.data() == loan.array.view.data();
    };
    if (std::ranges::none_of(arrays_, is_same))
      arrays_.push_back({loan, allocation_of(loan.object)});
  }

  const Indices& watch_indices(nb::handle object, std::string_view name) {
    const std::optional<IntegerView> given = view_integers(object, name);
    if (given && graph_.writes(GraphArrays().read(given->first_words))) {
      // An earlier call computes them, so they are copied within the launch. It watches them too.
      Indices& copy = graph_.keep(read_indices(object, name));
      copy_integers(*given, IntegerView::of(copy.values));
      return copy;
    }
    const Range whole = allocation_of(object);
    const auto bytes = row_major(std::bit_cast<const u8*>(whole.begin), 1, whole.size);
    if (!given && graph_.writes(GraphArrays().read(AnyArray(bytes))))
      raise(invalid_type(name, " is computed by the graph; it must then be int32 or int64"));
    // Calls that have the same copies can share a plan.
    for (WatchedIndices& own : indices_) {
      if (!own.object.is(object)) continue;
      own.update();
      return own.copy;
    }
    indices_.push_back(
        {nb::borrow(object), std::string(name), allocation_of(object), read_indices(object, name)});
    return indices_.back().copy;
  }

 private:
  void check_idle() const {
    if (is_replaying_ || self_.is_valid())
      raise(invalid_value("the graph is recording or running; it serves one call at a time"));
  }

  std::vector<WatchedArray> arrays_;
  std::deque<WatchedIndices> indices_;
  std::pair<std::size_t, std::size_t> begun_;  ///< Their sizes when the recording began.
  nb::object self_;                            ///< It keeps the graph alive while it records.
  bool is_replaying_ = false;
  Graph graph_;
};

}  // namespace

void copy_integers(const IntegerView& from, const IntegerView& to) {
  if (recording_graph() == nullptr) return to.assign(from);
  recording_graph()->add_task(GraphArrays().read(from.first_words).write(to.first_words), [=] {
    to.assign(from);
    return Status();
  });
}

void watch(const Loan& loan) {
  if (PythonGraph::recording != nullptr) PythonGraph::recording->watch(loan);
}

const Indices& watch_indices(nb::handle object, std::string_view name) {
  return PythonGraph::recording->watch_indices(object, name);
}

void bind_graph(nb::module_& module) {
  nb::class_<GraphCounts>(module, "GraphCounts", "What a replay does, counted from its plan.")
      .def_ro("launches", &GraphCounts::launches, "1, unless some call runs between launches.")
      .def_ro("synchronizations", &GraphCounts::synchronizations,
              "How often the worker that waits most must wait for another.")
      .def_ro("worker_bytes", &GraphCounts::worker_bytes, "The weights that each thread reads.")
      .def_ro("balance", &GraphCounts::balance,
              "The mean thread's bytes, over the sum for each stage of its busiest thread's.")
      .def_ro("scratch_bytes", &GraphCounts::scratch_bytes, "The memory that the graph owns.")
      .def("node_bytes", &GraphCounts::node_bytes, "nodes"_a,
           "The weights that each of this many NUMA nodes reads.");
  const auto any = nb::arg().none();
  nb::class_<PythonGraph>(
      module, "Graph",
      "Operator calls that are recorded once, and replayed as one launch.\n\n"
      "Inside `with graph:`, this thread's calls are checked and planned, and do not run. Their\n"
      "results are filled by each `replay`, which reads the arrays as they are by then.")
      .def(nb::init<>())
      .def("__enter__", &PythonGraph::enter)
      .def("__exit__", &PythonGraph::exit, any, any, any)
      .def("replay", &PythonGraph::replay<true>,
           "Runs the recorded calls, with the same bits as if they were made one by one.")
      .def("_replay_unchecked", &PythonGraph::replay<false>,
           "For a caller that knows that no array has moved. A tensor's check takes microseconds.")
      .def("counts", &PythonGraph::counts, "Counts what a replay does on the current threads.");
  module.def("_is_recording", [] { return recording_graph() != nullptr; });
}

}  // namespace tilewright::python
