// The extension module, with the process-wide settings.

#include "module.hpp"

#include <nanobind/stl/string_view.h>

#include "arrays.hpp"
#include "tilewright/arch/targets.hpp"
#include "tilewright/runtime/caches.hpp"
#include "tilewright/runtime/context.hpp"
#include "tilewright/runtime/cpu_name.hpp"

namespace tilewright::python {
namespace {

using namespace nb::literals;

nb::dict info() {
  nb::dict sizes;
  sizes["l1"] = caches().l1;
  sizes["l2"] = caches().l2;
  sizes["l3"] = caches().l3;
  nb::list available;
  AllTargets::for_each_available([&](auto target) { available.append(name_of(target.isa)); });

  nb::dict result;
  result["cpu"] = std::string_view(cpu_name());
  result["isa"] = name_of(unwrap(AllTargets::choose()));
  result["available_isas"] = available;
  result["threads"] = unwrap(get_num_threads());
  result["caches"] = sizes;
  return result;
}

void bind_settings(nb::module_& module) {
  module.def("info", &info,
             "The CPU, the instruction set in use, the thread count and the cache sizes in bytes.");
  module.def(
      "set_num_threads", [](Index n) { check(set_num_threads(n)); }, "n"_a,
      "Sets how many threads an operator may use, counting its caller.");
  module.def(
      "get_num_threads", [] { return unwrap(get_num_threads()); },
      "How many threads an operator may use, counting its caller.");
  module.def(
      "set_batch_invariant", &set_batch_invariant, "on"_a,
      "While it is on, a row's bits depend neither on the other rows nor on the thread count.");
  module.def("is_batch_invariant", &is_batch_invariant, "What `set_batch_invariant` last set.");
  module.def("set_fast_math", &set_fast_math, "on"_a,
             "While it is on, products of floats or with quantised weights may round their "
             "operands to bfloat16, where the CPU has units for that.");
  module.def("is_fast_math", &is_fast_math, "What `set_fast_math` last set.");
}

}  // namespace
}  // namespace tilewright::python

NB_MODULE(_native, module) {
  using namespace tilewright::python;
  nb::set_leak_warnings(false);  // The library never prints.
  import_array_libraries();
  module.attr("__version__") = TILEWRIGHT_VERSION;
  module.def("_view_dlpack", &view_dlpack);
  bind_settings(module);
  bind_weights(module);
  bind_published(module);
  bind_products(module);
  bind_logits(module);
  bind_grouped(module);
  bind_cache(module);
  bind_attention(module);
  bind_feed_forward(module);
  bind_rows(module);
  bind_recurrent(module);
  bind_team(module);
  bind_layer(module);
  bind_sampling(module);
  bind_snapshots(module);
  bind_graph(module);
  bind_distributed(module);
  bind_planning(module);
  bind_aicore(module);
  bind_torch_threads(module);
  bind_benchmarks(module);
}
