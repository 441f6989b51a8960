// What ggml sees when it loads the plug-in: its entry point, its registry entry and its device.

#include "device.hpp"

#include <fstream>

#include "buffers.hpp"
#include "compatibility.hpp"
#include "errors.hpp"
#include "ggml-backend-impl.h"
#include "tilewright/arch/targets.hpp"

namespace tilewright::ggml {
namespace {

constexpr const char* plugin_name = "Tilewright";

/// llama.cpp chooses a buffer type for a weight by asking for a sample node, in which the weight
/// has an empty buffer of that type. Returns that weight, if this is such a node.
Node weight_being_placed(Node node) {
  const auto* const found = std::ranges::find_if(node->src, [](Node source) {
    return source != nullptr && source->view_src == nullptr && source->buffer != nullptr &&
           source->buffer->size == 0 && source->buffer->usage != GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
  });
  return found != std::end(node->src) ? *found : nullptr;
}

/// `--split-mode tensor` wraps the devices in a meta device, which then asks each of them.
bool is_ours(ggml_backend_dev_t owner) {
  return owner == device() ||
         (owner != nullptr && ggml_backend_dev_type(owner) == GGML_BACKEND_DEVICE_TYPE_META);
}

/// Whether the node uses weights or a cache of a layer that was given to another device. Rows of
/// weights do not count: llama.cpp always gives the embedding to the CPU, whose threads need not
/// wake for it. A table of integers does count: the cache of experts fills its own only while the
/// scheduler copies it to a device, which never happens in host memory.
bool belongs_elsewhere(Node node) {
  return std::ranges::any_of(node->src, [&](Node source) {
    const ggml_backend_buffer* const buffer =
        source != nullptr ? owner_of(source)->buffer : nullptr;
    if (buffer == nullptr || is_ours(buffer->buft->device)) return false;
    if (buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS)
      return node->op != GGML_OP_GET_ROWS || source->type == GGML_TYPE_I32;
    return buffer->usage != GGML_BACKEND_BUFFER_USAGE_COMPUTE;
  });
}

/// The device claims whatever ggml's CPU code can compute, and calls that code itself where it has
/// none of its own. llama.cpp would otherwise turn off each fused operator that lands on the CPU.
bool supports_op(ggml_backend_dev_t /*device*/, Node node) {
  if (const Node weight = weight_being_placed(node);
      weight && weight->buffer->buft->device == device()) {
    const bool is_multiplied =
        weight == node->src[0] && weight->ne[1] > 1 &&
        (node->op == GGML_OP_MUL_MAT_ID || (node->op == GGML_OP_MUL_MAT && weight->ne[2] == 1));
    if (is_in_packed_buffer(weight) != (is_multiplied && is_packable(weight))) return false;
  }
  return !belongs_elsewhere(node) && ggml_backend_dev_supports_op(cpu_device(), node);
}

/// ggml's CPU device calls all memory free, as the pages of a mapped model can be dropped. Packed
/// weights cannot be.
void get_memory(ggml_backend_dev_t /*device*/, std::size_t* free, std::size_t* total) {
  ggml_backend_dev_memory(cpu_device(), free, total);
  std::ifstream facts("/proc/meminfo");
  for (std::string word; facts >> word;) {
    if (std::size_t kib = 0; word == "MemAvailable:" && facts >> kib) *free = kib << 10;
  }
}

void get_props(ggml_backend_dev_t own, ggml_backend_dev_props* props) {
  props->name = ggml_backend_dev_name(own);
  props->description = ggml_backend_dev_description(own);
  props->type = ggml_backend_dev_type(own);
  ggml_backend_dev_memory(own, &props->memory_free, &props->memory_total);
  // A mapped file would stay resident beside the packed weights while they load.
  props->caps.mmap_support = false;
}

ggml_backend_buffer_type_t* extra_buffer_types(ggml_backend_dev_t /*device*/) {
  static std::array<ggml_backend_buffer_type_t, 2> types{packed_buffer_type(), nullptr};
  return types.data();
}

/// With one device, splitting by rows changes nothing. llama.cpp only requires that it may ask.
ggml_backend_buffer_type_t split_buffer_type(int /*device*/, const float* /*shares*/) {
  return nullptr;
}

void* get_proc_address(ggml_backend_reg_t /*registry*/, const char* name) {
  const std::string_view wanted = name;
  if (wanted == "ggml_backend_set_n_threads") return reinterpret_cast<void*>(&set_threads);
  if (wanted == "ggml_backend_set_abort_callback")
    return reinterpret_cast<void*>(&set_abort_callback);
  if (wanted == "ggml_backend_dev_get_extra_bufts")
    return reinterpret_cast<void*>(&extra_buffer_types);
  if (wanted == "ggml_backend_split_buffer_type")
    return reinterpret_cast<void*>(&split_buffer_type);
  return nullptr;
}

ggml_backend_reg_t registry() {
  static ggml_backend_reg entry = [] {
    ggml_backend_reg own{};
    own.api_version = GGML_BACKEND_API_VERSION;
    own.iface.get_name = [](ggml_backend_reg_t) { return plugin_name; };
    own.iface.get_device_count = [](ggml_backend_reg_t) -> std::size_t { return 1; };
    own.iface.get_device = [](ggml_backend_reg_t, std::size_t) { return device(); };
    own.iface.get_proc_address = get_proc_address;
    return own;
  }();
  return &entry;
}

ggml_backend_device make_device() {
  ggml_backend_device own{};
  own.iface.get_name = [](ggml_backend_dev_t) { return plugin_name; };
  own.iface.get_description = [](ggml_backend_dev_t) {
    return ggml_backend_dev_description(cpu_device());
  };
  own.iface.get_memory = get_memory;
  // Only a GPU is given whole layers, with their caches and their flash attention. An integrated
  // one shares the host's memory, and gives way to a real GPU.
  own.iface.get_type = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_IGPU; };
  own.iface.get_props = get_props;
  own.iface.init_backend = [](ggml_backend_dev_t, const char*) { return make_backend(); };
  own.iface.get_buffer_type = [](ggml_backend_dev_t) { return plain_buffer_type(); };
  own.iface.supports_op = supports_op;
  own.iface.supports_buft = [](ggml_backend_dev_t, ggml_backend_buffer_type_t type) {
    return type->device == device() || ggml_backend_buft_is_host(type);
  };
  own.reg = registry();
  return own;
}

Status check_usable() {
  TILEWRIGHT_TRY(check_compatibility());
  TILEWRIGHT_TRY(AllTargets::choose().status());
  return get_num_threads().status();
}

}  // namespace

ggml_backend_dev_t device() {
  static ggml_backend_device own = make_device();
  return &own;
}

}  // namespace tilewright::ggml

/// Returns null to refuse, and ggml then goes on without the plug-in.
extern "C" ggml_backend_reg_t ggml_backend_init() {
  using namespace tilewright::ggml;
  return guarded(check_usable) == GGML_STATUS_SUCCESS ? registry() : nullptr;
}
