#include "buffers.hpp"

#include <cstring>
#include <map>
#include <mutex>

#include "cpu.hpp"
#include "device.hpp"
#include "errors.hpp"
#include "ggml-backend-impl.h"
#include "tilewright/ops/formats.hpp"
#include "tilewright/ops/rows.hpp"
#include "tilewright/runtime/buffer.hpp"

namespace tilewright::ggml {
namespace {

std::atomic<std::uint64_t> generation{0};

/// The context of a buffer of either type. Contexts on several threads may share a model.
struct Storage {
  Buffer memory;
  std::mutex mutex{};
  std::map<const void*, std::vector<ops::Weights>> packed{};  ///< By the tensor's address.
};

Storage& storage_of(ggml_backend_buffer_t buffer) {
  return *static_cast<Storage*>(buffer->context);
}

/// llama.cpp has no thread count when it loads a model, so this takes the library's default.
Status pack_on_all_threads(Node tensor, const void* data) {
  const Result<int> threads = get_num_threads();
  TILEWRIGHT_TRY(threads.status());
  Cpu cpu(*threads);
  Result<std::vector<ops::Weights>> matrices = pack_matrices(tensor, data, {&cpu});
  TILEWRIGHT_TRY(matrices.status());
  Storage& storage = storage_of(tensor->buffer);
  const std::lock_guard lock(storage.mutex);
  storage.packed.insert_or_assign(tensor->data, std::move(*matrices));
  ++generation;
  return {};
}

/// ggml's buffers cannot report an error, so an access that cannot be served ends the program.
std::byte* bytes_at(Node tensor, std::size_t offset) {
  if (guarded([&] { return unpack(tensor); }) != GGML_STATUS_SUCCESS)
    GGML_ABORT("Tilewright cannot give access to the bytes of %s", tensor->name);
  return static_cast<std::byte*>(tensor->data) + offset;
}

void set_tensor(ggml_backend_buffer_t buffer, ggml_tensor* tensor, const void* data,
                std::size_t offset, std::size_t size) {
  // If packing fails, the tensor is stored as it is, which is only slower.
  if (buffer->buft == packed_buffer_type() && size == ggml_nbytes(tensor) && is_packable(tensor) &&
      guarded([&] { return pack_on_all_threads(tensor, data); }) == GGML_STATUS_SUCCESS)
    return;
  std::memcpy(bytes_at(tensor, offset), data, size);
}

void forget_packed(ggml_backend_buffer_t buffer) {
  Storage& storage = storage_of(buffer);
  const std::lock_guard lock(storage.mutex);
  if (!std::exchange(storage.packed, {}).empty()) ++generation;
}

ggml_backend_buffer_i buffer_functions() {
  ggml_backend_buffer_i own{};
  own.free_buffer = [](ggml_backend_buffer_t buffer) { delete &storage_of(buffer); };
  own.get_base = [](ggml_backend_buffer_t buffer) -> void* {
    return storage_of(buffer).memory.data();
  };
  own.memset_tensor = [](ggml_backend_buffer_t, ggml_tensor* tensor, std::uint8_t value,
                         std::size_t offset,
                         std::size_t size) { std::memset(bytes_at(tensor, offset), value, size); };
  own.set_tensor = set_tensor;
  own.get_tensor = [](ggml_backend_buffer_t, Node tensor, void* data, std::size_t offset,
                      std::size_t size) { std::memcpy(data, bytes_at(tensor, offset), size); };
  own.clear = [](ggml_backend_buffer_t buffer, std::uint8_t value) {
    forget_packed(buffer);
    std::memset(storage_of(buffer).memory.data(), value, buffer->size);
  };
  own.reset = forget_packed;
  return own;
}

ggml_backend_buffer_t allocate_buffer(ggml_backend_buffer_type_t type, std::size_t size) {
  ggml_backend_buffer_t buffer = nullptr;
  guarded([&] {
    Result<Buffer> memory = Buffer::allocate(static_cast<Index>(size), "a ggml buffer");
    TILEWRIGHT_TRY(memory.status());
    if (type == packed_buffer_type()) memory->use_small_pages();  // Few of them are ever touched.
    buffer =
        ggml_backend_buffer_init(type, buffer_functions(), new Storage{std::move(*memory)}, size);
    return Status();
  });
  return buffer;
}

ggml_backend_buffer_type make_buffer_type() {
  ggml_backend_buffer_type type{};
  type.iface.get_name = [](ggml_backend_buffer_type_t own) {
    return own == packed_buffer_type() ? "Tilewright_packed" : "Tilewright";
  };
  type.iface.alloc_buffer = allocate_buffer;
  type.iface.get_alignment = [](ggml_backend_buffer_type_t) -> std::size_t {
    return cache_line_bytes;
  };
  type.device = device();
  return type;
}

}  // namespace

ggml_backend_buffer_type_t plain_buffer_type() {
  static ggml_backend_buffer_type type = make_buffer_type();
  return &type;
}

ggml_backend_buffer_type_t packed_buffer_type() {
  static ggml_backend_buffer_type type = make_buffer_type();
  return &type;
}

bool is_packable(Node tensor) {
  const bool is_known =
      float_type(tensor->type) ||
      (ggml_blck_size(tensor->type) > 1 && ops::is_quantized_format(ggml_type_name(tensor->type)));
  return is_known && is_leaf(tensor) && !ggml_is_empty(tensor) && tensor->ne[3] == 1;
}

Result<std::vector<ops::Weights>> pack_matrices(Node tensor, const void* data,
                                                const Context& context) {
  std::vector<ops::Weights> matrices;
  for (Index i = 0; i < tensor->ne[2]; ++i) {
    const std::span bytes(static_cast<const u8*>(data) + matrices.size() * tensor->nb[2],
                          tensor->nb[2]);
    Result<ops::Weights> matrix =
        ops::pack_gguf(bytes, ggml_type_name(tensor->type), tensor->ne[1], tensor->ne[0], context);
    TILEWRIGHT_TRY(matrix.status());
    matrices.push_back(std::move(*matrix));
  }
  return matrices;
}

bool is_in_packed_buffer(Node tensor) {
  const ggml_backend_buffer* const buffer = owner_of(tensor)->buffer;
  return buffer != nullptr && buffer->buft == packed_buffer_type();
}

std::vector<ops::Weights> packed_matrices(Node tensor) {
  if (!is_in_packed_buffer(tensor)) return {};
  Storage& storage = storage_of(owner_of(tensor)->buffer);
  const std::lock_guard lock(storage.mutex);
  const auto found = storage.packed.find(owner_of(tensor)->data);
  return found != storage.packed.end() ? found->second : std::vector<ops::Weights>();
}

Status unpack(Node tensor) {
  if (!is_in_packed_buffer(tensor)) return {};
  const Node owner = owner_of(tensor);
  Storage& storage = storage_of(owner->buffer);
  const std::lock_guard lock(storage.mutex);
  const auto found = storage.packed.find(owner->data);
  if (found == storage.packed.end()) return {};
  if (!float_type(owner->type)) {
    return invalid_value(owner->name,
                         " is packed for products, but is also needed in ggml's layout; ",
                         "load it with --override-tensor ", owner->name, "=Tilewright");
  }
  const Index n = owner->ne[1];
  const Index k = owner->ne[0];
  std::vector<f32> values(static_cast<std::size_t>(n * k));
  epilogue::Program copy;
  copy.load(array(values.data(), {n, k}));
  SerialExecutor serial;
  for (Index i = 0; const ops::Weights& matrix : found->second) {
    TILEWRIGHT_TRY(matrix.dequantize(row_major(values.data(), n, k)));
    const AnyOutput own = array_of(owner).from({i++}, 0, array_of(owner, 2).layout());
    TILEWRIGHT_TRY(ops::evaluate(copy, own, {&serial}));
  }
  storage.packed.erase(found);
  ++generation;
  return {};
}

std::uint64_t packing_generation() { return generation; }

}  // namespace tilewright::ggml
