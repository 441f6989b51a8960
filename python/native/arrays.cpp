#include "arrays.hpp"

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <nanobind/ndarray.h>
#include <numpy/arrayobject.h>

#include <memory>

namespace tilewright::python {
namespace {

/// Interned once, as looking an attribute up by a C string would be much of a tiny call's time.
struct Names {
  static nb::handle intern(const char* name) {
    return own(PyUnicode_InternFromString(name)).release();
  }

  nb::handle torch = intern("torch"), tensor = intern("Tensor"), dtype = intern("dtype"),
             shape = intern("shape"), stride = intern("stride"), data_ptr = intern("data_ptr"),
             is_cpu = intern("is_cpu"), is_neg = intern("is_neg"), layout = intern("layout"),
             strided = intern("strided"), requires_grad = intern("requires_grad"),
             new_empty = intern("new_empty");
  std::array<nb::handle, 3> dtypes{intern("float32"), intern("float16"), intern("bfloat16")};
};

const Names& names() {
  static const Names interned;
  return interned;
}

constexpr std::array all_dtypes{DType::f32, DType::f16, DType::bf16};

nb::handle long_name(DType dtype) { return names().dtypes[static_cast<std::size_t>(dtype)]; }

[[noreturn]] void refuse_type(std::string_view name, std::string_view type) {
  raise(invalid_type(name, " has type ", type, "; it must be float32, float16 or bfloat16"));
}

[[noreturn]] void refuse_read_only(std::string_view name) {
  raise(invalid_value(name, " is read-only; it must be writable"));
}

/// `extent(i)` and `stride(i)` are outermost first.
template <class Extent, class Stride>
ArrayLayout layout_of(std::string_view name, Index rank, const Extent& extent,
                      const Stride& stride) {
  if (rank > max_rank) {
    raise(invalid_value(name, " has ", rank, " dimensions; it must have at most ", max_rank));
  }
  ArrayLayout layout;
  for (int axis = 0; axis < rank; ++axis) {
    const auto position = static_cast<std::size_t>(rank - 1 - axis);
    layout.set(axis, extent(position), stride(position));
  }
  return layout;
}

// NumPy

int numpy_type(DType dtype) {
  if (dtype != DType::bf16) return dtype == DType::f32 ? NPY_FLOAT : NPY_HALF;
  static int bfloat16 = NPY_NOTYPE;  // Not an initialiser: importing lets other threads run.
  if (bfloat16 == NPY_NOTYPE) {
    const nb::object type = nb::module_::import_("ml_dtypes").attr("bfloat16");
    bfloat16 = nb::cast<int>(nb::module_::import_("numpy").attr("dtype")(type).attr("num"));
  }
  return bfloat16;
}

std::optional<DType> dtype_from_numpy(const PyArray_Descr* descriptor) {
  if (!PyArray_ISNBO(descriptor->byteorder)) return std::nullopt;
  for (const DType dtype : all_dtypes) {
    if (descriptor->type_num == numpy_type(dtype)) return dtype;
  }
  return std::nullopt;
}

BorrowedArray borrow_numpy(nb::handle object, std::string_view name, Access access) {
  auto* array = reinterpret_cast<PyArrayObject*>(object.ptr());
  const std::optional<DType> dtype = dtype_from_numpy(PyArray_DESCR(array));
  if (!dtype) refuse_type(name, text_of(object.attr("dtype")));
  if (access == Access::write && !PyArray_ISWRITEABLE(array)) refuse_read_only(name);

  const int size_bits = element_bytes(*dtype) == 4 ? 2 : 1;
  bool whole_elements = true;
  const ArrayLayout layout = layout_of(
      name, PyArray_NDIM(array), [&](std::size_t i) { return PyArray_DIMS(array)[i]; },
      [&](std::size_t i) {
        const Index bytes = PyArray_STRIDES(array)[i];
        whole_elements &= PyArray_DIMS(array)[i] <= 1 || (bytes >> size_bits << size_bits) == bytes;
        return bytes >> size_bits;
      });
  if (whole_elements) return {{PyArray_DATA(array), *dtype, layout}, nb::borrow(object)};

  // A field of a packed record array: the one input that is copied.
  if (access == Access::write) {
    raise(
        invalid_value(name, " has strides that are not whole elements; it must have such strides"));
  }
  return borrow_numpy(own(PyArray_NewCopy(array, NPY_CORDER)), name, access);
}

nb::object new_numpy(const ArrayLayout& shape, DType dtype) {
  std::array<npy_intp, max_rank> extents{};
  for (int i = 0; i < shape.rank(); ++i) {
    extents[static_cast<std::size_t>(i)] = shape.extent(shape.rank() - 1 - i);
  }
  return own(PyArray_SimpleNew(shape.rank(), extents.data(), numpy_type(dtype)));
}

// torch. It is read through its Python attributes, so that one build serves every version.

/// Null unless the program has imported torch.
nb::handle loaded_torch() {
  PyObject* module = PyDict_GetItem(PyImport_GetModuleDict(), names().torch.ptr());
  return module == Py_None ? nullptr : module;
}

bool is_tensor(nb::handle object) {
  const nb::handle torch = loaded_torch();
  if (!torch.is_valid()) return false;
  const nb::object type = nb::getattr(torch, names().tensor);
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr())) != 0;
}

std::optional<DType> dtype_from_torch(nb::handle type) {
  for (const DType dtype : all_dtypes) {
    if (type.is(nb::getattr(loaded_torch(), long_name(dtype)))) return dtype;
  }
  return std::nullopt;
}

nb::object call_method(nb::handle object, nb::handle method) {
  return own(PyObject_CallMethodNoArgs(object.ptr(), method.ptr()));
}

BorrowedArray borrow_tensor(nb::handle tensor, std::string_view name, Access access) {
  const auto is_true = [](const nb::object& flag) { return flag.ptr() == Py_True; };
  const std::optional<DType> dtype = dtype_from_torch(nb::getattr(tensor, names().dtype));
  if (!dtype) refuse_type(name, text_of(tensor.attr("dtype")));
  if (!is_true(nb::getattr(tensor, names().is_cpu))) {
    raise(
        invalid_value(name, " is on ", text_of(tensor.attr("device")), "; it must be on the CPU"));
  }
  if (!nb::getattr(tensor, names().layout).is(nb::getattr(loaded_torch(), names().strided))) {
    raise(invalid_type(name, " has layout ", text_of(tensor.attr("layout")), "; it must be dense"));
  }
  if (access != Access::copy && is_true(nb::getattr(tensor, names().requires_grad)) &&
      is_true(loaded_torch().attr("is_grad_enabled")())) {
    raise(invalid_value(name, " requires a gradient, which these operators do not compute; ",
                        "call them under torch.no_grad(), or detach it"));
  }
  if (is_true(call_method(tensor, names().is_neg))) {
    raise(invalid_value(name, " is a lazily negated view; call resolve_neg() on it"));
  }

  const auto shape = nb::cast<nb::tuple>(nb::getattr(tensor, names().shape));
  const auto strides = nb::cast<nb::tuple>(call_method(tensor, names().stride));
  const ArrayLayout layout = layout_of(
      name, static_cast<Index>(shape.size()),
      [&](std::size_t i) { return nb::cast<Index>(shape[i]); },
      [&](std::size_t i) { return nb::cast<Index>(strides[i]); });
  void* data = PyLong_AsVoidPtr(call_method(tensor, names().data_ptr).ptr());
  return {{data, *dtype, layout}, nb::borrow(tensor)};
}

nb::object new_tensor(nb::handle like, const ArrayLayout& shape, DType dtype) {
  nb::list extents;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) extents.append(shape.extent(axis));
  return like.attr(names().new_empty)(
      extents, nb::arg("dtype") = nb::getattr(loaded_torch(), long_name(dtype)));
}

// DLPack

std::optional<DType> dtype_from_dlpack(nb::dlpack::dtype type) {
  using Code = nb::dlpack::dtype_code;
  const auto is = [&](Code code, int bits) {
    return type.code == static_cast<std::uint8_t>(code) && type.bits == bits && type.lanes == 1;
  };
  if (is(Code::Float, 32)) return DType::f32;
  if (is(Code::Float, 16)) return DType::f16;
  return is(Code::Bfloat, 16) ? std::optional(DType::bf16) : std::nullopt;
}

BorrowedArray borrow_dlpack(nb::handle object, std::string_view name, Access access) {
  using Imported = nb::ndarray<nb::ro>;
  auto array = std::make_unique<Imported>();
  if (!nb::try_cast(object, *array, false)) {
    raise(invalid_type(name, " is of type ", class_name(object),
                       "; it must be a NumPy array, a torch tensor or a DLPack array"));
  }
  if (array->device_type() != nb::device::cpu::value) {
    raise(invalid_value(name, " is on another device; it must be on the CPU"));
  }
  const std::optional<DType> dtype = dtype_from_dlpack(array->dtype());
  if (!dtype) refuse_type(name, text_of(nb::getattr(object, "dtype", nb::str("unknown"))));
  if (nb::ndarray<> writable; access == Access::write && !nb::try_cast(object, writable, false)) {
    refuse_read_only(name);
  }
  const ArrayLayout layout = layout_of(
      name, static_cast<Index>(array->ndim()),
      [&](std::size_t i) { return static_cast<Index>(array->shape(i)); },
      [&](std::size_t i) { return array->stride(i); });
  const AnyOutput view(const_cast<void*>(array->data()), *dtype, layout);
  return {view, nb::capsule(array.release(),
                            [](void* held) noexcept { delete static_cast<Imported*>(held); })};
}

}  // namespace

void import_array_libraries() {
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
  names();
}

BorrowedArray borrow(nb::handle object, std::string_view name, Access access) {
  if (PyArray_Check(object.ptr())) return borrow_numpy(object, name, access);
  if (is_tensor(object)) return borrow_tensor(object, name, access);
  return borrow_dlpack(object, name, access);
}

DType parse_dtype(nb::handle dtype, std::string_view name) {
  std::optional<DType> parsed;
  if (nb::isinstance<nb::str>(dtype)) {
    for (const DType known : all_dtypes) {
      if (text_of(dtype) == name_of(known) || dtype.equal(long_name(known))) parsed = known;
    }
  } else if (loaded_torch().is_valid()) {
    parsed = dtype_from_torch(dtype);
  }
  if (parsed) return *parsed;

  PyArray_Descr* descriptor = nullptr;
  if (PyArray_DescrConverter(dtype.ptr(), &descriptor) == NPY_SUCCEED) {
    const nb::object owner = nb::steal(reinterpret_cast<PyObject*>(descriptor));
    parsed = dtype_from_numpy(descriptor);
  }
  PyErr_Clear();
  if (parsed) return *parsed;
  raise(invalid_type(name, " is ", text_of(dtype), "; it must be float32, float16 or bfloat16"));
}

BorrowedArray new_array(nb::handle like, const ArrayLayout& shape, DType dtype) {
  if (!PyArray_Check(like.ptr()) && is_tensor(like)) {
    nb::object tensor = new_tensor(like, shape, dtype);
    void* data = PyLong_AsVoidPtr(call_method(tensor, names().data_ptr).ptr());
    return {{data, dtype, shape}, std::move(tensor)};
  }
  nb::object array = new_numpy(shape, dtype);
  void* data = PyArray_DATA(reinterpret_cast<PyArrayObject*>(array.ptr()));
  return {{data, dtype, shape}, std::move(array)};
}

nb::object as_result(nb::handle like, BorrowedArray array) {
  if (!PyArray_Check(array.owner.ptr())) return std::move(array.owner);
  if (!PyArray_Check(like.ptr()) && nb::hasattr(like, "__array_namespace__")) {
    return like.attr("__array_namespace__")().attr("asarray")(array.owner);
  }
  return own(PyArray_Return(reinterpret_cast<PyArrayObject*>(array.owner.release().ptr())));
}

Indices read_indices(nb::handle object, std::string_view name) {
  const nb::object given = own(PyArray_FROM_O(object.ptr()));
  auto* array = reinterpret_cast<PyArrayObject*>(given.ptr());
  if (!PyArray_ISINTEGER(array) && PyArray_SIZE(array) > 0) {
    raise(invalid_type(name, " has type ", text_of(given.attr("dtype")),
                       "; it must be int32 or int64"));
  }
  const nb::object flat =
      own(PyArray_FROM_OTF(given.ptr(), NPY_INT64, NPY_ARRAY_IN_ARRAY | NPY_ARRAY_FORCECAST));
  const auto* first =
      static_cast<const Index*>(PyArray_DATA(reinterpret_cast<PyArrayObject*>(flat.ptr())));
  return {{first, first + PyArray_SIZE(array)}, given.attr("shape")};
}

}  // namespace tilewright::python
