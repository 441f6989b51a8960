#include "tensors.hpp"

namespace tilewright::python {
namespace {

/// Attribute names, interned once, as a look-up by C string would be much of a tiny call's time.
struct Names {
  static nb::handle intern(const char* name) {
    return own(PyUnicode_InternFromString(name)).release();
  }

  nb::handle torch = intern("torch"), tensor = intern("Tensor"), dtype = intern("dtype"),
             shape = intern("shape"), stride = intern("stride"), data_ptr = intern("data_ptr"),
             is_cpu = intern("is_cpu"), is_neg = intern("is_neg"), layout = intern("layout"),
             strided = intern("strided"), requires_grad = intern("requires_grad"),
             new_empty = intern("new_empty"), is_nested = intern("is_nested"),
             storage_offset = intern("storage_offset"), jit = intern("jit"),
             is_tracing = intern("is_tracing");
  std::array<nb::handle, all_dtypes.size()> dtypes =
      std::apply([](auto... type) { return std::array{intern(long_name(type))...}; }, all_dtypes);
};

const Names& names() {
  static const Names interned;
  return interned;
}

/// Returns the torch module, or null if the program has not imported it.
nb::handle loaded_torch() {
  PyObject* module = PyDict_GetItem(PyImport_GetModuleDict(), names().torch.ptr());
  return module == Py_None ? nullptr : module;
}

/// Returns torch's object for a type, or Ellipsis if this version of torch lacks it.
nb::object torch_type(DType dtype) {
  return nb::getattr(loaded_torch(), names().dtypes[static_cast<std::size_t>(dtype)],
                     nb::ellipsis());
}

nb::object call_method(nb::handle object, nb::handle method) {
  return own(PyObject_CallMethodNoArgs(object.ptr(), method.ptr()));
}

bool is_true(const nb::object& flag) { return flag.ptr() == Py_True; }

void* data_of(nb::handle tensor) {
  return PyLong_AsVoidPtr(call_method(tensor, names().data_ptr).ptr());
}

/// Raises under torch.jit.trace, which would record the result's allocation but not what fills it.
void refuse_tracing() {
  if (is_true(call_method(nb::getattr(loaded_torch(), names().jit), names().is_tracing))) {
    raise(invalid_value("torch.jit.trace is recording, and cannot see these operators"));
  }
}

void check_plain(nb::handle tensor, std::string_view name, Access access) {
  if (!is_true(nb::getattr(tensor, names().is_cpu))) {
    raise(
        invalid_value(name, " is on ", text_of(tensor.attr("device")), "; it must be on the CPU"));
  }
  if (!nb::getattr(tensor, names().layout).is(nb::getattr(loaded_torch(), names().strided)) ||
      is_true(nb::getattr(tensor, names().is_nested))) {
    raise(invalid_type(name, " is sparse, nested or opaque; it must be dense"));
  }
  if (access != Access::copy && is_true(nb::getattr(tensor, names().requires_grad)) &&
      is_true(loaded_torch().attr("is_grad_enabled")())) {
    raise(invalid_value(name, " requires a gradient, which these operators do not compute; ",
                        "call them under torch.no_grad(), or detach it"));
  }
  if (is_true(call_method(tensor, names().is_neg))) {
    raise(invalid_value(name, " is a lazily negated view; call resolve_neg() on it"));
  }
}

/// Bumps the tensor's version, so that a backward pass that saved it fails and does not use the new
/// values.
void tell_autograd_of_write(nb::handle tensor) {
  if (is_true(tensor.attr("is_inference")())) return;
  const nb::object graph = loaded_torch().attr("autograd").attr("graph");
  if (nb::hasattr(graph, "increment_version")) graph.attr("increment_version")(tensor);
}

}  // namespace

bool is_tensor(nb::handle object) {
  const nb::handle torch = loaded_torch();
  if (!torch.is_valid()) return false;
  const nb::object type = nb::getattr(torch, names().tensor);
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr())) != 0;
}

std::optional<DType> dtype_from_torch(nb::handle type) {
  if (!loaded_torch().is_valid()) return std::nullopt;
  for (const DType dtype : all_dtypes) {
    if (type.is(torch_type(dtype))) return dtype;
  }
  return std::nullopt;
}

BorrowedArray borrow_tensor(nb::handle tensor, std::string_view name, Access access, Kinds kinds) {
  const std::optional<DType> dtype = dtype_from_torch(nb::getattr(tensor, names().dtype));
  if (!is_among(dtype, kinds)) refuse_type(name, text_of(tensor.attr("dtype")), kinds);
  check_plain(tensor, name, access);
  if (access == Access::write) {
    refuse_tracing();
    tell_autograd_of_write(tensor);
  }

  const auto shape = nb::cast<nb::tuple>(nb::getattr(tensor, names().shape));
  const auto strides = nb::cast<nb::tuple>(call_method(tensor, names().stride));
  const ArrayLayout layout = layout_of(
      name, static_cast<Index>(shape.size()),
      [&](std::size_t i) { return nb::cast<Index>(shape[i]); },
      [&](std::size_t i) { return nb::cast<Index>(strides[i]); });
  void* data = data_of(tensor);
  const auto offset = nb::cast<Index>(call_method(tensor, names().storage_offset));
  if (!layout.empty() && std::bit_cast<Index>(data) == offset * element_bytes(*dtype)) {
    raise(invalid_value(name, " has no storage; it may have been freed"));
  }
  return {{data, *dtype, layout}, nb::borrow(tensor)};
}

Range storage_of(nb::handle tensor) {
  const nb::object storage = tensor.attr("untyped_storage")();
  return {std::bit_cast<Index>(data_of(storage)), nb::cast<Index>(storage.attr("nbytes")())};
}

BorrowedArray new_tensor(nb::handle like, const ArrayLayout& shape, DType dtype) {
  refuse_tracing();
  nb::list extents;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) extents.append(shape.extent(axis));
  nb::object tensor = like.attr(names().new_empty)(extents, nb::arg("dtype") = torch_type(dtype));
  return {{data_of(tensor), dtype, shape}, std::move(tensor)};
}

}  // namespace tilewright::python
