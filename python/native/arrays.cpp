#include "arrays.hpp"

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <nanobind/ndarray.h>
#include <numpy/arrayobject.h>

#include <cstring>
#include <memory>

#include "graph.hpp"
#include "tensors.hpp"

namespace tilewright::python {
namespace {

[[noreturn]] void refuse_read_only(std::string_view name) {
  raise(invalid_value(name, " is read-only; it must be writable"));
}

// NumPy

bool is_from_ml_dtypes(DType dtype) {
  return dtype == DType::bf16 || dtype == DType::f8_e4m3 || dtype == DType::f8_e5m2;
}

int numpy_type(DType dtype) {
  // The numbers of ml_dtypes' types are filled in on first use. A static initialiser must not do
  // it, as importing lets other threads run.
  static std::array<int, all_dtypes.size()> numbers{NPY_FLOAT, NPY_HALF,  NPY_NOTYPE, NPY_INT8,
                                                    NPY_UINT8, NPY_INT32, NPY_NOTYPE, NPY_NOTYPE};
  int& number = numbers[static_cast<std::size_t>(dtype)];
  if (number == NPY_NOTYPE) {
    const nb::object type = nb::module_::import_("ml_dtypes").attr(long_name(dtype));
    number = nb::cast<int>(nb::module_::import_("numpy").attr("dtype")(type).attr("num"));
  }
  return number;
}

std::optional<DType> dtype_from_numpy(const PyArray_Descr* descriptor) {
  if (!PyArray_ISNBO(descriptor->byteorder)) return std::nullopt;
  for (const DType dtype : all_dtypes) {
    // NumPy's own types are found without importing ml_dtypes, which is slow.
    if (is_from_ml_dtypes(dtype) != PyTypeNum_ISUSERDEF(descriptor->type_num)) continue;
    if (descriptor->type_num == numpy_type(dtype)) return dtype;
  }
  return std::nullopt;
}

BorrowedArray borrow_numpy(nb::handle object, std::string_view name, Access access, Kinds kinds) {
  auto* array = reinterpret_cast<PyArrayObject*>(object.ptr());
  const std::optional<DType> dtype = dtype_from_numpy(PyArray_DESCR(array));
  if (!is_among(dtype, kinds)) refuse_type(name, text_of(object.attr("dtype")), kinds);
  if (!PyArray_CheckExact(object.ptr()) && nb::hasattr(object, "mask")) {
    raise(invalid_type(name, " is a masked array; it must be a plain one, as filled() gives"));
  }
  if (access == Access::write && !PyArray_ISWRITEABLE(array)) refuse_read_only(name);

  const int size_bits = static_cast<int>(element_bytes(*dtype) / 2);
  bool whole_elements = true;
  const ArrayLayout layout = layout_of(
      name, PyArray_NDIM(array), [&](std::size_t i) { return PyArray_DIMS(array)[i]; },
      [&](std::size_t i) {
        const Index bytes = PyArray_STRIDES(array)[i];
        whole_elements &= PyArray_DIMS(array)[i] <= 1 || (bytes >> size_bits << size_bits) == bytes;
        return bytes >> size_bits;
      });
  if (whole_elements) return {{PyArray_DATA(array), *dtype, layout}, nb::borrow(object)};

  // This is a field of a packed record array, which is the only kind of input that is copied.
  if (access == Access::write || recording_graph() != nullptr) {
    raise(invalid_value(name,
                        " has a stride that is not a whole number of elements; it must be one"));
  }
  return borrow_numpy(own(PyArray_NewCopy(array, NPY_CORDER)), name, access, kinds);
}

BorrowedArray new_numpy(const ArrayLayout& shape, DType dtype) {
  std::array<npy_intp, max_rank> extents{};
  for (int i = 0; i < shape.rank(); ++i) {
    extents[static_cast<std::size_t>(i)] = shape.extent(shape.rank() - 1 - i);
  }
  nb::object array = own(PyArray_SimpleNew(shape.rank(), extents.data(), numpy_type(dtype)));
  void* data = PyArray_DATA(reinterpret_cast<PyArrayObject*>(array.ptr()));
  return {{data, dtype, shape}, std::move(array)};
}

// DLPack

std::optional<DType> dtype_from_dlpack(nb::dlpack::dtype type) {
  using Code = nb::dlpack::dtype_code;
  const auto is = [&](Code code, int bits) {
    return type.code == static_cast<std::uint8_t>(code) && type.bits == bits && type.lanes == 1;
  };
  if (is(Code::Float, 32)) return DType::f32;
  if (is(Code::Float, 16)) return DType::f16;
  if (is(Code::Int, 8)) return DType::i8;
  if (is(Code::UInt, 8)) return DType::u8;
  if (is(Code::Int, 32)) return DType::i32;
  // Older versions of nanobind have no names for DLPack's 8-bit floats.
  if (is(Code{10}, 8)) return DType::f8_e4m3;
  if (is(Code{12}, 8)) return DType::f8_e5m2;
  return is(Code::Bfloat, 16) ? std::optional(DType::bf16) : std::nullopt;
}

using Imported = nb::ndarray<nb::ro>;

std::unique_ptr<Imported> import_dlpack(nb::handle object, std::string_view name) {
  auto array = std::make_unique<Imported>();
  if (!nb::try_cast(object, *array, false)) {
    raise(invalid_type(name, " is of type ", class_name(object),
                       "; it must be a NumPy array, a torch tensor or a DLPack array"));
  }
  if (array->device_type() != nb::device::cpu::value) {
    raise(invalid_value(name, " is on another device; it must be on the CPU"));
  }
  return array;
}

nb::object owner_of(std::unique_ptr<Imported> array) {
  return nb::capsule(array.release(),
                     [](void* held) noexcept { delete static_cast<Imported*>(held); });
}

BorrowedArray borrow_dlpack(nb::handle object, std::string_view name, Access access, Kinds kinds) {
  std::unique_ptr<Imported> array = import_dlpack(object, name);
  const std::optional<DType> dtype = dtype_from_dlpack(array->dtype());
  if (!is_among(dtype, kinds))
    refuse_type(name, text_of(nb::getattr(object, "dtype", nb::str("unknown"))), kinds);
  if (nb::ndarray<> writable; access == Access::write && !nb::try_cast(object, writable, false)) {
    refuse_read_only(name);
  }
  const ArrayLayout layout = layout_of(
      name, static_cast<Index>(array->ndim()),
      [&](std::size_t i) { return static_cast<Index>(array->shape(i)); },
      [&](std::size_t i) { return array->stride(i); });
  const AnyOutput view(const_cast<void*>(array->data()), *dtype, layout);
  return {view, owner_of(std::move(array))};
}

}  // namespace

void import_array_libraries() {
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
}

BorrowedArray borrow(nb::handle object, std::string_view name, Access access, Kinds kinds) {
  const auto borrow_as = PyArray_Check(object.ptr()) ? borrow_numpy
                         : is_tensor(object)         ? borrow_tensor
                                                     : borrow_dlpack;
  BorrowedArray array = borrow_as(object, name, access, kinds);
  if (recording_graph() != nullptr)
    watch({nb::borrow(object), std::string(name), access, kinds, array});
  return array;
}

void IntegerView::assign(const IntegerView& from) const {
  const auto place = [](const AnyOutput& array, Index number) {
    const ArrayLayout& layout = array.layout();
    auto* word = static_cast<i32*>(array.data());
    for (int axis = 0; axis < layout.rank(); number /= layout.extent(axis++))
      word += number % layout.extent(axis) * layout.stride(axis);
    return word;
  };
  const ArrayLayout& layout = first_words.layout();
  for (Index i = 0; i < layout.batch_count() * layout.extent(1) * layout.extent(0); ++i) {
    const i32* const source = place(from.first_words, i);
    const Index value = from.is_wide ? *reinterpret_cast<const Index*>(source) : *source;
    std::memcpy(place(first_words, i), &value, is_wide ? sizeof(Index) : sizeof(i32));
  }
}

std::optional<IntegerView> view_integers(nb::handle object, std::string_view name) {
  if (!PyArray_Check(object.ptr()) && !is_tensor(object)) return std::nullopt;
  const nb::object shared = own(PyArray_FROM_O(object.ptr()));
  auto* const array = reinterpret_cast<PyArrayObject*>(shared.ptr());
  if (!PyArray_ISSIGNED(array) || !PyArray_ISBEHAVED_RO(array) || PyArray_ITEMSIZE(array) < 4)
    return std::nullopt;
  const ArrayLayout layout = layout_of(
      name, PyArray_NDIM(array), [&](std::size_t i) { return PyArray_DIMS(array)[i]; },
      [&](std::size_t i) { return PyArray_STRIDES(array)[i] / bytes_of<i32>; });
  return IntegerView{{PyArray_DATA(array), DType::i32, layout}, PyArray_ITEMSIZE(array) == 8};
}

Range allocation_of(nb::handle object) {
  if (!PyArray_Check(object.ptr())) return is_tensor(object) ? storage_of(object) : Range{};
  auto* const array = reinterpret_cast<PyArrayObject*>(object.ptr());
  if (PyObject* const base = PyArray_BASE(array)) {
    if (PyArray_Check(base) || is_tensor(base)) return allocation_of(base);
  }
  return {std::bit_cast<Index>(PyArray_DATA(array)), PyArray_NBYTES(array)};
}

nb::tuple view_dlpack(nb::handle object, nb::handle name) {
  std::unique_ptr<Imported> array = import_dlpack(object, string_argument(name, "name"));
  const nb::dlpack::dtype type = array->dtype();
  const int bits = type.bits * type.lanes;
  if (bits == 0 || bits % 8 != 0) {
    raise(
        invalid_type(text_of(name), " has elements of ", bits, " bits; they must be whole bytes"));
  }
  std::vector<npy_intp> extents;
  std::vector<npy_intp> strides;
  for (std::size_t i = 0; i < array->ndim(); ++i) {
    extents.push_back(static_cast<npy_intp>(array->shape(i)));
    strides.push_back(array->stride(i) * (bits / 8));
  }
  const nb::object view =
      own(PyArray_New(&PyArray_Type, static_cast<int>(extents.size()), extents.data(), NPY_VOID,
                      strides.data(), const_cast<void*>(array->data()), bits / 8, 0, nullptr));
  if (PyArray_SetBaseObject(reinterpret_cast<PyArrayObject*>(view.ptr()),
                            owner_of(std::move(array)).release().ptr()) != 0)
    throw nb::python_error();
  return nb::make_tuple(view, type.code, type.lanes);
}

DType parse_dtype(nb::handle dtype, std::string_view name, Kinds kinds) {
  std::optional<DType> parsed;
  if (nb::isinstance<nb::str>(dtype)) {
    for (const DType known : all_dtypes) {
      if (text_of(dtype) == name_of(known) || text_of(dtype) == long_name(known)) parsed = known;
    }
  } else {
    parsed = dtype_from_torch(dtype);
  }
  if (is_among(parsed, kinds)) return *parsed;

  PyArray_Descr* descriptor = nullptr;
  if (PyArray_DescrConverter(dtype.ptr(), &descriptor) == NPY_SUCCEED) {
    const nb::object owner = nb::steal(reinterpret_cast<PyObject*>(descriptor));
    parsed = dtype_from_numpy(descriptor);
  }
  PyErr_Clear();
  if (is_among(parsed, kinds)) return *parsed;
  raise(invalid_type(name, " is ", text_of(dtype), "; it must be ", list_of(kinds, long_name)));
}

BorrowedArray new_array(nb::handle like, const ArrayLayout& shape, DType dtype) {
  const bool is_for_torch = !PyArray_Check(like.ptr()) && is_tensor(like);
  BorrowedArray array = is_for_torch ? new_tensor(like, shape, dtype) : new_numpy(shape, dtype);
  if (recording_graph() != nullptr)
    watch({array.owner, "a result", Access::write, Kinds::any, array});
  return array;
}

nb::object as_result(nb::handle like, BorrowedArray array) {
  // Each conversion may copy, and a copy would not see what a replay writes.
  if (!PyArray_Check(array.owner.ptr()) || recording_graph() != nullptr)
    return std::move(array.owner);
  if (!PyArray_Check(like.ptr()) && nb::hasattr(like, "__array_namespace__")) {
    return like.attr("__array_namespace__")().attr("asarray")(array.owner);
  }
  return own(PyArray_Return(reinterpret_cast<PyArrayObject*>(array.owner.release().ptr())));
}

nb::object new_indices(std::span<const Index> values) {
  npy_intp size = std::ssize(values);
  nb::object array = own(PyArray_SimpleNew(1, &size, NPY_INT64));
  std::ranges::copy(
      values, static_cast<Index*>(PyArray_DATA(reinterpret_cast<PyArrayObject*>(array.ptr()))));
  return array;
}

Indices read_indices(nb::handle object, std::string_view name) {
  const nb::object given = own(PyArray_FROM_O(object.ptr()));
  auto* array = reinterpret_cast<PyArrayObject*>(given.ptr());
  if (!PyArray_ISINTEGER(array) && PyArray_SIZE(array) > 0) {
    raise(invalid_type(name, " has type ", text_of(given.attr("dtype")),
                       "; it must be int32 or int64, or another type of integer"));
  }
  const nb::object flat =
      own(PyArray_FROM_OTF(given.ptr(), NPY_INT64, NPY_ARRAY_IN_ARRAY | NPY_ARRAY_FORCECAST));
  const auto* first =
      static_cast<const Index*>(PyArray_DATA(reinterpret_cast<PyArrayObject*>(flat.ptr())));
  Indices read{{first, first + PyArray_SIZE(array)}, given.attr("shape")};
  // A huge unsigned number must stay out of range, and not become a -1 that means "none".
  if (PyArray_ISUNSIGNED(array))
    std::ranges::replace_if(
        read.values, [](Index one) { return one < 0; }, INT64_MAX);
  return read;
}

}  // namespace tilewright::python
