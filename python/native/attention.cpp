// Attention. tilewright._ops.attention is its front, and passes the options as a dict.

#include "attention.hpp"

#include "module.hpp"

namespace tilewright::python {
namespace {

nb::object dense(nb::handle query, nb::handle key, nb::handle value, nb::handle enable_gqa,
                 const nb::dict& options) {
  AttentionCall given(query, options);
  const AnyArray keys = given.call.array(key, "key");
  const AnyArray values = given.call.array(value, "value");
  return given.run(given.dense_shape(keys, values, enable_gqa), [&](const auto&... rest) {
    return ops::attention(given.query, keys, values, rest...);
  });
}

nb::object varlen(nb::handle q, nb::handle k, nb::handle v, nb::handle cu_seqlens_q,
                  nb::handle cu_seqlens_k, const nb::dict& options) {
  AttentionCall given(q, options);
  const AnyArray keys = given.call.array(k, "key");
  const AnyArray values = given.call.array(v, "value");
  const attention::Varlen sequences{given.call.index_vector(cu_seqlens_q, "cu_seqlens_q"),
                                    given.call.index_vector(cu_seqlens_k, "cu_seqlens_k")};
  return given.run(given.shape_with(values.columns()), [&](const auto&... rest) {
    return ops::attention_varlen(given.query, keys, values, sequences, rest...);
  });
}

nb::object paged(nb::handle query, const Cache& cache, const nb::tuple& tables,
                 const nb::dict& options) {
  AttentionCall given(query, options);
  const attention::Paged sequences = pages_of(given.call, tables);
  const ops::KVCache& pool = cache.use();
  return given.run(given.shape_with(pool.values.columns()), [&](const auto&... rest) {
    return ops::paged_attention(given.query, pool, sequences, rest...);
  });
}

AttentionPlan plan(nb::handle query, const Cache& cache, const nb::tuple& tables,
                   const nb::dict& options) {
  AttentionCall given(query, options);
  const attention::Paged sequences = pages_of(given.call, tables);
  const BorrowedArray out =
      new_array(nb::none(), given.shape_with(cache.view.values.columns()), DType::f32);
  return unwrap(without_gil([&] {
    return ops::plan_attention(given.query, cache.view, sequences, out.view, given.options());
  }));
}

nb::tuple merge(const nb::tuple& outs, const nb::tuple& lses, nb::handle out,
                nb::handle out_dtype) {
  if (outs.size() != lses.size() || outs.empty()) {
    raise(invalid_value("outs has ", outs.size(), " parts and lses has ", lses.size(),
                        "; they must have as many, and at least one"));
  }
  std::vector<BorrowedArray> owners;
  std::vector<ops::PartialAttention> parts;
  for (std::size_t i = 0; i < outs.size(); ++i) {
    const auto part = [&](const nb::tuple& list, const std::string& name) -> AnyArray {
      return owners.emplace_back(borrow(list[i], name + "[" + std::to_string(i) + "]")).view;
    };
    parts.push_back({part(outs, "outs"), part(lses, "lses")});
  }
  const nb::object like = outs[0];
  const ArrayLayout& shape = parts[0].out.layout();
  BorrowedArray lse = new_array(like, AttentionCall::rows_shape(shape), DType::f32);
  const nb::object merged =
      Output(like, parts[0].out.dtype(), contiguous_like(shape), out, out_dtype)
          .fill([&](const AnyOutput& result) {
            return ops::merge_attention(parts, result, lse.view);
          });
  return nb::make_tuple(merged, as_result(like, std::move(lse)));
}

nb::list work_of(const AttentionPlan& plan) {
  nb::list items;
  for (const schedule::WorkItem& item : plan.work())
    items.append(
        nb::make_tuple(item.batch, item.column, item.row, item.k_steps.begin, item.k_steps.end()));
  return items;
}

}  // namespace

void bind_attention(nb::module_& module) {
  nb::class_<AttentionPlan>(module, "AttentionPlan",
                            "How a step's attention will run. `plan_attention` makes them.")
      .def_prop_ro("workers", &AttentionPlan::workers, "How many it is divided for.")
      .def_prop_ro(
          "tile",
          [](const AttentionPlan& plan) {
            return nb::make_tuple(plan.tile().rows, plan.tile().depth);
          },
          "(rows, keys). The query heads of a KV head are rows of one tile, token by token.")
      .def_prop_ro("item_heads", &AttentionPlan::item_heads,
                   "How many KV heads an item of `work` has, from its own on.")
      .def_prop_ro("workspace_bytes", &AttentionPlan::workspace_bytes,
                   "All the memory that a run needs.")
      .def_prop_ro(
          "work", &work_of,
          "In running order: (sequence, kv_head, tile_row, key_begin, key_end), counted in tiles.");
  const auto any = nb::arg().none();
  module.def("_attention", &dense, any, any, any, any, any);
  module.def("_attention_varlen", &varlen, any, any, any, any, any, any);
  module.def("_paged_attention", &paged, any, any, any, any);
  module.def("_plan_attention", &plan, any, any, any, any);
  module.def("_merge_attention", &merge, any, any, any, any);
}

}  // namespace tilewright::python
