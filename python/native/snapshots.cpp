// Tells whether Python objects have changed. tilewright.hf asks this of a hundred modules before
// each call of a model, which in Python would take as long as a short query does.

#include "call.hpp"
#include "module.hpp"

namespace tilewright::python {
namespace {

/// Whether a list has just these items, or a dict just these keys and values in turn.
bool holds_same_items(PyObject* container, std::span<PyObject* const> items) {
  if (!PyDict_Check(container)) {
    const auto size = static_cast<std::size_t>(PyList_GET_SIZE(container));
    return std::ranges::equal(std::span(PySequence_Fast_ITEMS(container), size), items);
  }
  if (2 * PyDict_GET_SIZE(container) != std::ssize(items)) return false;
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  auto next = items.begin();
  for (Py_ssize_t position = 0; PyDict_Next(container, &position, &key, &value) != 0; next += 2) {
    if (key != next[0] || value != next[1]) return false;
  }
  return true;
}

std::span<PyObject* const> items_of(nb::handle tuple) {
  return {PySequence_Fast_ITEMS(tuple.ptr()),
          static_cast<std::size_t>(PyTuple_GET_SIZE(tuple.ptr()))};
}

/// Each of `contents` is a tuple of a dict or a list, and then what it held. Each of `attributes`
/// is (owner, name, value). Everything is compared by identity.
bool are_unchanged(const nb::tuple& contents, const nb::tuple& attributes) {
  return std::ranges::all_of(items_of(contents),
                             [](PyObject* entry) {
                               const auto own = items_of(entry);
                               return holds_same_items(own[0], own.subspan(1));
                             }) &&
         std::ranges::all_of(items_of(attributes), [](PyObject* entry) {
           const auto own = items_of(entry);
           return nb::getattr(own[0], own[1], nb::ellipsis()).ptr() == own[2];
         });
}

}  // namespace

void bind_snapshots(nb::module_& module) { module.def("_are_unchanged", &are_unchanged); }

}  // namespace tilewright::python
