#pragma once

#include <nanobind/nanobind.h>

namespace tilewright::python {

void bind_weights(nanobind::module_& module);
void bind_products(nanobind::module_& module);
void bind_logits(nanobind::module_& module);
void bind_grouped(nanobind::module_& module);
void bind_cache(nanobind::module_& module);
void bind_attention(nanobind::module_& module);
void bind_feed_forward(nanobind::module_& module);
void bind_rows(nanobind::module_& module);
void bind_recurrent(nanobind::module_& module);
void bind_layer(nanobind::module_& module);
void bind_sampling(nanobind::module_& module);
void bind_snapshots(nanobind::module_& module);
void bind_published(nanobind::module_& module);
void bind_graph(nanobind::module_& module);
void bind_team(nanobind::module_& module);
void bind_distributed(nanobind::module_& module);
void bind_planning(nanobind::module_& module);
void bind_aicore(nanobind::module_& module);
void bind_torch_threads(nanobind::module_& module);

/// The native half of `tilewright bench`, from bench/.
void bind_benchmarks(nanobind::module_& module);

}  // namespace tilewright::python
