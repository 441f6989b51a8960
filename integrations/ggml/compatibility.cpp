// Each check lets ggml itself show where it keeps something, in a way that is safe if that has
// moved. The later checks rely on the earlier ones.

#include "compatibility.hpp"

#include <dlfcn.h>

#include <cstring>

#include "ggml-backend-impl.h"
#include "ggml-impl.h"
#include "tensors.hpp"

namespace tilewright::ggml {
namespace {

Status require(bool is_alike, std::string_view what) {
  if (is_alike) return {};
  return invalid_value("this ggml (", ggml_version(), ") differs in ", what,
                       " from the one that the plug-in was built for, so the plug-in is not used; "
                       "build it against this llama.cpp");
}

thread_local std::size_t called_slot = 0;

/// Stands in for any of ggml's structs of pointers, with room to spare. Each slot holds a function
/// that ignores its arguments, and notes that it was called.
template <class Struct>
class StandIn {
 public:
  Struct* get() { return reinterpret_cast<Struct*>(slots_.data()); }

  /// Whether `value`, which one of ggml's functions read, came from this offset.
  template <class T>
  bool is_at(std::size_t offset, T value) const {
    const auto bytes = std::as_bytes(std::span(&value, 1));
    return std::memcmp(&slots_[offset / sizeof(Slot)], bytes.data(), bytes.size()) == 0;
  }

  /// Whether `call(the struct, arguments...)` goes through the function at this offset.
  bool calls(std::size_t offset, const auto& call, auto... arguments) {
    called_slot = slots_.size();
    call(get(), arguments...);
    return called_slot * sizeof(Slot) == offset;
  }

 private:
  using Slot = void* (*)();

  template <std::size_t Number>
  static void* note() {
    called_slot = Number;
    return &called_slot;
  }

  template <std::size_t... Numbers>
  static constexpr std::array<Slot, sizeof...(Numbers)> make_slots(
      std::index_sequence<Numbers...> /*all*/) {
    return {&note<Numbers>...};
  }

  std::array<Slot, 48> slots_ = make_slots(std::make_index_sequence<48>());
};

Status check_tensors_and_graphs(ggml_context* memory) {
  ggml_tensor* const x = ggml_new_tensor_2d(memory, GGML_TYPE_F32, 4, 3);
  TILEWRIGHT_TRY(
      require(ggml_get_name(x) == x->name && x->ne[1] == 3 && x->nb[1] == 16, "its tensors"));
  ggml_tensor* const scaled = ggml_scale_bias(memory, x, 2, 3);
  ggml_tensor* const view = ggml_view_1d(memory, scaled, 4, 16);
  ggml_set_output(view);
  TILEWRIGHT_TRY(require(scaled->src[0] == x && parameter<f32>(scaled, 1) == 3 &&
                             view->view_src == scaled && view->view_offs == 16 &&
                             view->flags == GGML_TENSOR_FLAG_OUTPUT,
                         "its tensors"));
  ggml_cgraph* const graph = ggml_new_graph_custom(memory, 4, false);
  ggml_build_forward_expand(graph, view);
  // A graph's lists follow it in memory, which gives away its size.
  return require(ggml_graph_nodes(graph) == reinterpret_cast<ggml_tensor**>(graph + 1) &&
                     graph->nodes == ggml_graph_nodes(graph) && graph->n_nodes == 2 &&
                     graph->leafs == graph->nodes + 4 && graph->visited_hash_set.size < 64 &&
                     ggml_node_get_use_count(graph, 0) == 1 &&
                     (scaled->flags & GGML_TENSOR_FLAG_COMPUTE) != 0,
                 "its graphs");
}

/// Builds a node of each operator that the plug-in knows by its number.
Status check_operators(ggml_context* memory) {
  ggml_tensor* const x = ggml_new_tensor_3d(memory, GGML_TYPE_F32, 2, 2, 2);
  ggml_tensor* const matrix = ggml_new_tensor_2d(memory, GGML_TYPE_F32, 2, 2);
  ggml_tensor* const ids = ggml_new_tensor_2d(memory, GGML_TYPE_I32, 2, 2);
  ggml_tensor* const positions = ggml_new_tensor_1d(memory, GGML_TYPE_I32, 2);
  ggml_tensor* const rope =
      ggml_rope_ext(memory, x, positions, nullptr, 2, GGML_ROPE_TYPE_NEOX, 4, 5, 6, 7, 8, 9, 10);
  ggml_tensor* const attention = ggml_flash_attn_ext(memory, x, x, x, nullptr, 1, 0, 3);
  const std::initializer_list<std::pair<Node, ggml_op>> nodes{
      {ggml_dup(memory, x), GGML_OP_DUP},
      {ggml_add(memory, x, x), GGML_OP_ADD},
      {ggml_add_id(memory, x, matrix, ids), GGML_OP_ADD_ID},
      {ggml_sub(memory, x, x), GGML_OP_SUB},
      {ggml_mul(memory, x, x), GGML_OP_MUL},
      {ggml_div(memory, x, x), GGML_OP_DIV},
      {ggml_sqr(memory, x), GGML_OP_SQR},
      {ggml_sqrt(memory, x), GGML_OP_SQRT},
      {ggml_norm(memory, x, 1), GGML_OP_NORM},
      {ggml_rms_norm(memory, x, 1), GGML_OP_RMS_NORM},
      {ggml_mul_mat(memory, x, x), GGML_OP_MUL_MAT},
      {ggml_mul_mat_id(memory, x, x, ids), GGML_OP_MUL_MAT_ID},
      {ggml_scale(memory, x, 1), GGML_OP_SCALE},
      {ggml_cpy(memory, x, x), GGML_OP_CPY},
      {ggml_cont(memory, x), GGML_OP_CONT},
      {ggml_reshape_1d(memory, x, 8), GGML_OP_RESHAPE},
      {ggml_view_1d(memory, x, 1, 0), GGML_OP_VIEW},
      {ggml_permute(memory, x, 0, 2, 1, 3), GGML_OP_PERMUTE},
      {ggml_transpose(memory, x), GGML_OP_TRANSPOSE},
      {ggml_get_rows(memory, x, ids), GGML_OP_GET_ROWS},
      {ggml_set_rows(memory, x, x, ids), GGML_OP_SET_ROWS},
      {rope, GGML_OP_ROPE},
      {ggml_clamp(memory, x, 0, 1), GGML_OP_CLAMP},
      {attention, GGML_OP_FLASH_ATTN_EXT},
      {ggml_abs(memory, x), GGML_OP_UNARY},
      {ggml_swiglu(memory, x), GGML_OP_GLU}};
  for (const auto& [node, op] : nodes) TILEWRIGHT_TRY(require(node->op == op, "its operators"));
  // The last of each list that the plug-in knows: an insertion before it would move it.
  return require(
      parameter<int>(ggml_gelu_erf(memory, x), 0) == GGML_UNARY_OP_GELU_ERF &&
          parameter<int>(ggml_swiglu_clamp(memory, x, x, 1), 0) == GGML_GLU_OP_SWIGLU_CLAMP &&
          parameter<int>(rope, 4) == 4 && parameter<f32>(rope, 10) == 10 &&
          parameter<f32>(attention, 2) == 3,
      "its operators' parameters");
}

bool has_same_buffer_types() {
  using Type = ggml_backend_buffer_type;
  StandIn<Type> own;
  return own.is_at(offsetof(Type, device), ggml_backend_buft_get_device(own.get())) &&
         own.calls(offsetof(Type, iface.get_name), ggml_backend_buft_name) &&
         own.calls(offsetof(Type, iface.alloc_buffer), ggml_backend_buft_alloc_buffer, 1U) &&
         own.calls(offsetof(Type, iface.get_alignment), ggml_backend_buft_get_alignment) &&
         own.calls(offsetof(Type, iface.is_host), ggml_backend_buft_is_host);
}

bool has_same_buffers(ggml_context* memory) {
  using Type = ggml_backend_buffer;
  StandIn<Type> own;
  if (!own.is_at(offsetof(Type, buft), ggml_backend_buffer_get_type(own.get())) ||
      !own.is_at(offsetof(Type, size), ggml_backend_buffer_get_size(own.get())) ||
      !own.is_at(offsetof(Type, usage), ggml_backend_buffer_get_usage(own.get())))
    return false;
  own.get()->buft = ggml_backend_cpu_buffer_type();
  std::array<f32, 1> data{};
  ggml_tensor* const tensor = ggml_new_tensor_1d(memory, GGML_TYPE_F32, 1);
  tensor->buffer = own.get();
  tensor->data = data.data();
  return own.calls(offsetof(Type, iface.get_base), ggml_backend_buffer_get_base) &&
         own.calls(offsetof(Type, iface.clear), ggml_backend_buffer_clear, std::uint8_t{0}) &&
         own.calls(offsetof(Type, iface.reset), ggml_backend_buffer_reset) &&
         own.calls(offsetof(Type, iface.memset_tensor),
                   [&](Type*) { ggml_backend_tensor_memset(tensor, 0, 0, 1); }) &&
         own.calls(offsetof(Type, iface.set_tensor),
                   [&](Type*) { ggml_backend_tensor_set(tensor, data.data(), 0, 1); }) &&
         own.calls(offsetof(Type, iface.get_tensor),
                   [&](Type*) { ggml_backend_tensor_get(tensor, data.data(), 0, 1); });
}

bool has_same_backends() {
  using Type = ggml_backend;
  StandIn<Type> own;
  return own.is_at(offsetof(Type, device), ggml_backend_get_device(own.get())) &&
         own.calls(offsetof(Type, iface.get_name), ggml_backend_name) &&
         own.calls(offsetof(Type, iface.free), ggml_backend_free) &&
         own.calls(offsetof(Type, iface.graph_compute), ggml_backend_graph_compute_async, nullptr);
}

bool has_same_devices() {
  using Type = ggml_backend_device;
  StandIn<Type> own;
  // ggml clears the properties before it asks for them, which gives away their size.
  alignas(ggml_backend_dev_props) std::array<u8, 4 * sizeof(ggml_backend_dev_props)> props{};
  props.fill(1);
  return own.is_at(offsetof(Type, reg), ggml_backend_dev_backend_reg(own.get())) &&
         own.calls(offsetof(Type, iface.get_name), ggml_backend_dev_name) &&
         own.calls(offsetof(Type, iface.get_description), ggml_backend_dev_description) &&
         own.calls(offsetof(Type, iface.get_memory), ggml_backend_dev_memory, nullptr, nullptr) &&
         own.calls(offsetof(Type, iface.get_type),
                   [](Type* device) { ggml_backend_dev_type(device); }) &&
         own.calls(offsetof(Type, iface.get_props), ggml_backend_dev_get_props,
                   reinterpret_cast<ggml_backend_dev_props*>(props.data())) &&
         std::ranges::count(props, 0) == sizeof(ggml_backend_dev_props) &&
         own.calls(offsetof(Type, iface.init_backend), ggml_backend_dev_init, nullptr) &&
         own.calls(offsetof(Type, iface.get_buffer_type), ggml_backend_dev_buffer_type) &&
         own.calls(offsetof(Type, iface.supports_op), ggml_backend_dev_supports_op, nullptr) &&
         own.calls(offsetof(Type, iface.supports_buft), ggml_backend_dev_supports_buft, nullptr);
}

bool has_same_registry() {
  using Type = ggml_backend_reg;
  StandIn<Type> own;
  return own.calls(offsetof(Type, iface.get_name), ggml_backend_reg_name) &&
         own.calls(offsetof(Type, iface.get_device_count), ggml_backend_reg_dev_count) &&
         own.calls(offsetof(Type, iface.get_device), ggml_backend_reg_dev_get, 0U) &&
         own.calls(offsetof(Type, iface.get_proc_address), ggml_backend_reg_get_proc_address, "");
}

/// Has a scheduler call `graph_optimize`, whose last argument must be on the scheduler's stack and
/// begin with one of ggml's own functions.
bool passes_allocator(ggml_context* memory) {
  thread_local const void* outer_frame;
  thread_local bool is_passed;
  const ggml_backend_ptr cpu(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr));
  outer_frame = __builtin_frame_address(0);
  is_passed = false;
  cpu->iface.graph_optimize = [](ggml_backend_t, ggml_cgraph*,
                                 ggml_backend_graph_optimize_params* allocator) {
    Dl_info given{};
    Dl_info known{};
    is_passed = __builtin_frame_address(0) < allocator && allocator < outer_frame &&
                dladdr(reinterpret_cast<void*>(allocator->add_alloc_dep), &given) != 0 &&
                dladdr(ggml_version(), &known) != 0 && given.dli_fbase == known.dli_fbase;
  };
  ggml_backend_t only = cpu.get();
  const ggml_backend_sched_ptr scheduler(
      ggml_backend_sched_new(&only, nullptr, 1, 4, false, false));
  ggml_cgraph* const graph = ggml_new_graph_custom(memory, 4, false);
  ggml_build_forward_expand(graph, ggml_sqr(memory, ggml_new_tensor_1d(memory, GGML_TYPE_F32, 1)));
  ggml_backend_sched_split_graph(scheduler.get(), graph);
  return is_passed;
}

}  // namespace

Status check_compatibility() {
  const ggml_context_ptr memory = make_context(64);
  TILEWRIGHT_TRY(check_tensors_and_graphs(memory.get()));
  TILEWRIGHT_TRY(check_operators(memory.get()));
  TILEWRIGHT_TRY(require(has_same_buffer_types(), "its buffer types"));
  TILEWRIGHT_TRY(require(has_same_buffers(memory.get()), "its buffers"));
  TILEWRIGHT_TRY(require(has_same_backends(), "its back ends"));
  TILEWRIGHT_TRY(require(has_same_devices(), "its devices"));
  TILEWRIGHT_TRY(require(has_same_registry(), "its registry"));
  if (ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU) == nullptr)
    return invalid_value("ggml's CPU back end must be loaded first");
  return require(passes_allocator(memory.get()), "its scheduler");
}

}  // namespace tilewright::ggml
