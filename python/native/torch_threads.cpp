#include "module.hpp"

namespace tilewright::python {

void bind_torch_threads(nanobind::module_& /*module*/) {}

}  // namespace tilewright::python
