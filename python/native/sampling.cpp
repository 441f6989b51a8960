// Sampling. tilewright._models.sampling is its front.

#include "call.hpp"
#include "module.hpp"
#include "tilewright/ops/sample.hpp"

namespace tilewright::python {
namespace {

std::span<f32> logits_of(Call& call, nb::handle logits, Access access) {
  const AnyOutput row = call.array(logits, "logits", access);
  if (row.dtype() != DType::f32 || row.layout().rank() != 1 ||
      (row.columns() > 1 && row.layout().stride(0) != 1))
    raise(invalid_value("logits must be a contiguous vector of float32"));
  return {static_cast<f32*>(row.data()), static_cast<std::size_t>(row.columns())};
}

void penalize(nb::handle logits, nb::handle seen, f32 repetition) {
  Call call;
  check(ops::penalize(logits_of(call, logits, Access::write), call.index_vector(seen, "seen"),
                      {.repetition = repetition}));
}

Index sample(nb::handle logits, double uniform, double temperature, Index top_k, double top_p,
             double min_p, bool temperature_last) {
  Call call;
  return unwrap(ops::sample(logits_of(call, logits, Access::read), uniform,
                            {temperature, top_k, top_p, min_p, temperature_last}));
}

}  // namespace

void bind_sampling(nb::module_& module) {
  module.def("_penalize", &penalize);
  module.def("_sample", &sample);
}

}  // namespace tilewright::python
