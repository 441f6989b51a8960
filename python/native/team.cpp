// This file binds teams and their collectives, which tilewright.dist wraps.

#include "team.hpp"

#include "module.hpp"
#include "tilewright/comm/join.hpp"

namespace tilewright::python {
namespace {

/// Forms a team from an MPI communicator's number, or from the environment if that is None.
OpenTeam join(nb::handle communicator, nb::handle timeout, nb::handle stage_bytes,
              nb::handle host) {
  comm::TeamOptions options;
  options.wait_limits = {std::chrono::duration<double>(number_argument(timeout, "timeout")),
                         tilewright::detail::is_interrupt_requested};
  options.stage_bytes = optional_integer(stage_bytes, "stage_bytes").value_or(options.stage_bytes);
  if (!host.is_none()) options.host = string_argument(host, "host");
  const std::optional<Index> number = optional_integer(communicator, "the communicator");
  return {unwrap(without_gil([&] {
    return number ? comm::team_from_mpi(static_cast<int>(*number), options)
                  : comm::team_from_env(options);
  }))};
}

/// Runs an all-reduce if `for_all`, and otherwise a reduce-scatter.
nb::object reduce(OpenTeam& open, nb::handle x, nb::handle out, bool for_all) {
  comm::Team& team = *open;
  Call call;
  const AnyArray input = call.array(x, "x");
  const Index rows =
      for_all ? first_size(input) : even_part(first_size(input), team.size(), team.rank()).size;
  return Output(x, input.dtype(), resized(input.layout(), rows), out, nb::none())
      .fill([&](const AnyOutput& result) {
        return for_all ? ops::dist::all_reduce(team, input, result)
                       : ops::dist::reduce_scatter(team, input, result);
      });
}

/// Runs an all-to-all if `counts` is given, and otherwise an all-gather.
nb::tuple gather(OpenTeam& open, nb::handle x, nb::handle out, const nb::args& counts) {
  comm::Team& team = *open;
  Call call;
  const AnyArray input = call.array(x, "x", Access::read, Kinds::any);
  const auto sent =
      counts.empty() ? std::nullopt : std::optional(call.index_vector(counts[0], "counts"));
  std::optional<Output> output;
  Arriving arriving;
  arriving.run(
      [&](Index rows) {
        return dist::Outputs{output
                                 .emplace(x, input.dtype(), resized(input.layout(), rows), out,
                                          nb::none(), Kinds::any)
                                 .view()};
      },
      [&](const dist::Destination& to) {
        return sent ? ops::dist::all_to_all_v(team, input, *sent, to)
                    : ops::dist::all_gather(team, input, to);
      });
  return nb::make_tuple(std::move(*output).result(), arriving.counts());
}

}  // namespace

void bind_team(nb::module_& module) {
  comm_error_type =
      own(PyErr_NewExceptionWithDoc(
              "tilewright.dist.CommError",
              "Another rank is lost or late, refused its arguments, or made another call.",
              PyExc_RuntimeError, nullptr))
          .release()
          .ptr();
  module.attr("CommError") = nb::handle(comm_error_type);

  const auto any = nb::arg().none();
  module.def("_join", &join, any, any, any, any);
  nb::class_<OpenTeam>(module, "_Team")
      .def_prop_ro("rank", [](OpenTeam& open) { return (*open).rank(); })
      .def_prop_ro("size", [](OpenTeam& open) { return (*open).size(); })
      .def_prop_ro("spans_hosts", [](OpenTeam& open) { return (*open).spans_hosts(); })
      .def_prop_ro("calls",
                   [](OpenTeam& open) { return comm::detail::TeamAccess::state(*open).calls; })
      .def("close",
           [](OpenTeam& open) {
             std::optional<comm::Team> leaving = std::exchange(open.team, std::nullopt);
             check(without_gil([&] {
               leaving.reset();
               return Status();
             }));
           })
      .def("refuse",
           [](OpenTeam& open, nb::handle why) {
             comm::Team& team = *open;
             const Status refusal = invalid_value(string_argument(why, "why"));
             static_cast<void>(without_gil([&] { return team.refuse(refusal); }));
             if (PyErr_Occurred() != nullptr) throw nb::python_error();
           })
      .def("barrier",
           [](OpenTeam& open) { check(without_gil([&team = *open] { return team.barrier(); })); })
      .def(
          "refuse_second_call",
          [](OpenTeam& open) { check(refuse_second_call(comm::detail::TeamAccess::state(*open))); })
      .def("agree",
           [](OpenTeam& open, nb::handle statement) {
             const std::string_view text = string_argument(statement, "statement");
             const auto propose = [&](comm::detail::Collective& all) { return all.propose(text); };
             check(without_gil([&, &team = *open] { return comm::detail::call(team, propose); }));
           })
      .def("reduce", &reduce, any, any, nb::arg())
      .def("gather", &gather, any, any, nb::arg("counts"));
}

}  // namespace tilewright::python
