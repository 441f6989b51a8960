// The KV cache and its allocator. tilewright._ops.cache is their front.

#include "cache.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include "module.hpp"
#include "tilewright/ops/block_allocator.hpp"

namespace tilewright::python {
namespace {

using ops::BlockAllocator;

Cache allocate(nb::handle num_blocks, nb::handle block_size, nb::handle num_kv_heads,
               nb::handle head_dim, nb::handle dtype, nb::handle value_dim, nb::handle latent) {
  const ops::PagedKVCache own = unwrap(ops::PagedKVCache::allocate(
      {integer_argument(num_blocks, "num_blocks"), integer_argument(block_size, "block_size"),
       integer_argument(num_kv_heads, "num_kv_heads"), integer_argument(head_dim, "head_dim"),
       parse_dtype(dtype, "dtype", Kinds::cached), optional_integer(value_dim, "value_dim"),
       flag_argument(latent, "latent")}));
  return {own, {}};
}

Cache view(nb::handle keys, nb::handle values, nb::handle key_scales, nb::handle value_scales,
           bool writable) {
  Cache cache;
  const auto keep = [&](nb::handle object, std::string_view name, Access access, Kinds kinds) {
    cache.arrays.push_back({nb::borrow(object), std::string(name), access, kinds,
                            borrow(object, name, access, kinds)});
    return cache.arrays.back().array.view;
  };
  const Access access = writable ? Access::write : Access::read;
  cache.view = {keep(keys, "key_cache", access, Kinds::cached),
                keep(values, "value_cache", access, Kinds::cached)};
  const auto scales = [&](nb::handle object, std::string_view name) -> std::optional<AnyOutput> {
    if (object.is_none()) return std::nullopt;
    // Scales that differ by block are copied with their blocks, so they need the cache's access.
    const bool by_block = borrow(object, name).view.layout().stride(3) != 0;
    return keep(object, name, by_block ? access : Access::read, Kinds::floats);
  };
  cache.view.key_scales = scales(key_scales, "key_scale");
  cache.view.value_scales = scales(value_scales, "value_scale");
  check(cache.view.check());
  return cache;
}

void write(const Cache& cache, nb::handle key, nb::handle value, nb::handle slot_mapping,
           nb::handle rope) {
  Call call;
  const AnyArray keys = call.array(key, "key");
  const std::optional<AnyArray> values = call.optional_array(value, "value");
  const std::span<const Index> slots = call.index_vector(slot_mapping, "slot_mapping");
  const auto rotation =
      rope.is_none() ? std::nullopt : std::optional(rope_of(call, nb::tuple(rope)));
  const ops::KVCache& pool = cache.use();
  run_or_record([&] { return pool.write(keys, values, slots, rotation); });
}

nb::tuple read(const Cache& cache, nb::handle slot_mapping) {
  Call call;
  const std::span<const Index> slots = call.index_vector(slot_mapping, "slot_mapping");
  const auto tokens_like = [&](const AnyArray& stored) {
    return new_array(nb::none(),
                     ArrayLayout(std::array{std::ssize(slots), stored.rows(), stored.columns()}),
                     DType::f32);
  };
  const BorrowedArray key = tokens_like(cache.view.keys);
  const BorrowedArray value = tokens_like(cache.view.values);
  check(without_gil([&] { return cache.view.read(slots, key.view, value.view); }));
  return nb::make_tuple(key.owner, value.owner);
}

/// Returns a tuple of the slots, and either None or the blocks to copy from and to.
nb::tuple tuple_of(Result<BlockAllocator::Growth> result) {
  const auto [slots, copy] = unwrap(std::move(result));
  return nb::make_tuple(new_indices(slots),
                        copy ? nb::object(nb::make_tuple(copy->from, copy->to)) : nb::none());
}

Index sequence_of(nb::handle name) { return integer_argument(name, "sequence"); }

void bind_allocator(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<BlockAllocator>(module, "_Allocator")
      .def_static(
          "make",
          [](nb::handle blocks, nb::handle size) {
            return unwrap(BlockAllocator::make(integer_argument(blocks, "num_blocks"),
                                               integer_argument(size, "block_size")));
          },
          any, any)
      .def(
          "add",
          [](BlockAllocator& self, nb::handle sequence, nb::handle tokens) {
            return tuple_of(self.add(sequence_of(sequence), integer_argument(tokens, "tokens")));
          },
          any, any)
      .def(
          "extend",
          [](BlockAllocator& self, nb::handle sequence, nb::handle tokens) {
            return tuple_of(self.extend(sequence_of(sequence), integer_argument(tokens, "tokens")));
          },
          any, any)
      .def(
          "fork",
          [](BlockAllocator& self, nb::handle parent, nb::handle child, nb::handle tokens) {
            check(self.fork(sequence_of(parent), sequence_of(child),
                            optional_integer(tokens, "tokens")));
          },
          any, any, any)
      .def(
          "free",
          [](BlockAllocator& self, nb::handle sequence) {
            check(self.free(sequence_of(sequence)));
          },
          any)
      .def(
          "contains",
          [](const BlockAllocator& self, nb::handle sequence) {
            return self.contains(sequence_of(sequence));
          },
          any)
      .def(
          "length",
          [](const BlockAllocator& self, nb::handle sequence) {
            return unwrap(self.length(sequence_of(sequence)));
          },
          any)
      .def(
          "blocks",
          [](const BlockAllocator& self, nb::handle sequence) {
            return new_indices(unwrap(self.blocks(sequence_of(sequence))));
          },
          any)
      .def_prop_ro("free_blocks", &BlockAllocator::free_blocks);
}

}  // namespace

void bind_cache(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<Cache>(module, "_Cache")
      .def_static("allocate", &allocate, any, any, any, any, any, any, any)
      .def_static("view", &view, any, any, any, any, any)
      .def("write", &write, any, any, any, any)
      .def("read", &read, any)
      .def(
          "copy_block",
          [](const Cache& cache, nb::handle from, nb::handle to) {
            check(cache.view.copy_block(integer_argument(from, "source"),
                                        integer_argument(to, "target")));
          },
          any, any)
      .def_prop_ro("sizes",
                   [](const Cache& cache) {
                     const ops::KVCache& own = cache.view;
                     return nb::make_tuple(own.blocks(), own.block_size(), own.heads(),
                                           own.keys.columns(), own.values.columns());
                   })
      .def_prop_ro("dtype", [](const Cache& cache) { return name_of(cache.view.keys.dtype()); })
      .def_prop_ro("nbytes", [](const Cache& cache) {
        return cache.view.memory ? cache.view.memory->size() : 0;
      });
  bind_allocator(module);
}

}  // namespace tilewright::python
