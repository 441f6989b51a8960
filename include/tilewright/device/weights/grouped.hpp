#pragma once

#include "tilewright/device/weights/storage.hpp"

// Packing a format that shares scales. Its columns are sorted by group, and each group is padded to
// what the format decodes at once, so that groups may have any size and be in any order.

namespace tilewright::detail {

/// One row of weights, for a source to fill.
struct GroupedRow {
  u8* codes;          ///< For each column.
  std::byte* scales;  ///< For each group, in their own type.
  u8* zero_points;    ///< For each group, as codes, if the format has any.
};

class GroupedPacker {
  using Site = tile::detail::Site;

 public:
  /// `group_of` gives each column a group below `groups`.
  GroupedPacker(const tile::detail::Decoder& decoder, Index n, std::span<const i32> group_of,
                Index groups, DType scale_type)
      : storage_{.decoder = &decoder,
                 .n = n,
                 .k = std::ssize(group_of),
                 .run = tile::detail::longest_run,
                 .scale_type = scale_type},
        scale_bytes_(element_bytes(scale_type)),
        headers_(static_cast<std::size_t>(groups), -1) {
    sort_columns(group_of);
    place_sites();
  }

  /// `read(row, to)` is called on several threads.
  Result<WeightStorage> pack(const Context& context,
                             FunctionRef<void(Index, const GroupedRow&)> read) && {
    TILEWRIGHT_TRY(storage_.allocate(used_bytes_));
    TILEWRIGHT_TRY(storage_.fill_rows(context, [&](Range rows) {
      std::vector<u8> codes(static_cast<std::size_t>(storage_.k));
      std::vector<std::byte> scales(headers_.size() * sizeof(f32));
      std::vector<u8> zero_points(headers_.size(), storage_.decoder->zero_code);
      const GroupedRow buffers{codes.data(), scales.data(), zero_points.data()};
      for (Index row = rows.begin; row < rows.end(); ++row) {
        read(row, buffers);
        write(row, buffers);
      }
    }));
    if (in_order_) storage_.order = std::vector<i32>();
    return std::move(storage_);
  }

 private:
  void sort_columns(std::span<const i32> group_of) {
    std::vector<i32> columns(group_of.size());
    std::iota(columns.begin(), columns.end(), 0);
    const auto group = [&](i32 column) { return group_of.data()[column]; };
    std::stable_sort(columns.begin(), columns.end(),
                     [&](i32 x, i32 y) { return group(x) < group(y); });

    std::vector<i32>& order = storage_.order;
    const auto pad = [&](Index step) {
      order.resize(static_cast<std::size_t>(round_up(std::ssize(order), step)), -1);
    };
    for (i32 current = -1; const i32 column : columns) {
      if (std::exchange(current, group(column)) != group(column)) {
        pad(storage_.decoder->group);
        storage_.run = std::gcd(storage_.run, std::ssize(order));
      }
      in_order_ = in_order_ && column == std::ssize(order);
      order.push_back(column);
    }
    pad(formats::unit_depth);
    storage_.depth = {0, std::ssize(order)};

    // Padding is in the group before it.
    for (std::size_t k = 0; k < order.size(); k += Site::depth)
      site_groups_.push_back(order[k] >= 0 ? group(order[k]) : site_groups_.back());
  }

  /// A group's scales come just before its first block.
  void place_sites() {
    const Index header_bytes =
        tile::panel_width * (scale_bytes_ + (storage_.decoder->zero_points ? 1 : 0));
    const auto take = [&](Index bytes) {
      return static_cast<i32>(std::exchange(used_bytes_, used_bytes_ + bytes));
    };
    for (std::size_t site = 0; site < site_groups_.size(); site += 2) {
      const auto header = [&](std::size_t number) {
        i32& offset = headers_[static_cast<std::size_t>(site_groups_[number])];
        return offset = offset < 0 ? take(header_bytes) : offset;
      };
      const std::array scales{header(site), header(site + 1)};
      const i32 block = take(storage_.decoder->block_bytes);
      for (const i32 offset : scales) storage_.sites.push_back({block, offset});
    }
  }

  void write(Index row, const GroupedRow& from) const {
    std::byte* const panel = storage_.panel_of(row);
    const Index column = row % tile::panel_width;
    for (std::size_t group = 0; group < headers_.size(); ++group) {
      if (headers_[group] < 0) continue;
      std::byte* const header = panel + headers_[group];
      std::copy_n(from.scales + static_cast<Index>(group) * scale_bytes_, scale_bytes_,
                  header + column * scale_bytes_);
      if (storage_.decoder->zero_points)
        header[tile::panel_width * scale_bytes_ + column] = std::byte{from.zero_points[group]};
    }
    for (std::size_t k = 0; k < storage_.order.size(); k += formats::unit_depth) {
      std::array<u8, formats::unit_depth> codes;
      const bool whole = in_order_ && storage_.order[k + codes.size() - 1] >= 0;
      for (std::size_t i = 0; !whole && i < codes.size(); ++i) {
        const i32 source = storage_.order[k + i];
        codes[i] = source >= 0 ? from.codes[source]
                               : from.zero_points[site_groups_[(k + i) / Site::depth]];
      }
      storage_.decoder->set_codes(panel + storage_.sites[k / Site::depth].block, column,
                                  whole ? from.codes + k : codes.data());
    }
  }

  WeightStorage storage_;
  Index scale_bytes_;
  std::vector<i32> headers_;  // Where each group's scales are, or -1 if it has no columns.
  std::vector<i32> site_groups_;
  Index used_bytes_ = 0;
  bool in_order_ = true;
};

/// Of rows and columns of weights that share scales. They are grouped afresh.
inline Result<WeightStorage> slice_groups(const WeightStorage& from, Range rows, Range columns,
                                          const Context& context) {
  using tile::detail::Site;
  std::vector<i32> places(static_cast<std::size_t>(columns.size));
  std::vector<i32> group_of(places.size());
  std::vector<i32> headers;
  for (i32 k = 0; k < from.depth.size; ++k) {
    const Index column =
        (from.order.empty() ? k : from.order[static_cast<std::size_t>(k)]) - columns.begin;
    if (column < 0 || column >= columns.size) continue;
    const i32 header = from.sites[static_cast<std::size_t>(k / Site::depth)].scales;
    if (headers.empty() || headers.back() != header) headers.push_back(header);
    places[static_cast<std::size_t>(column)] = k;
    group_of[static_cast<std::size_t>(column)] = static_cast<i32>(headers.size() - 1);
  }

  const Index scale_bytes = element_bytes(from.scale_type);
  return GroupedPacker(*from.decoder, rows.size, group_of, std::ssize(headers), from.scale_type)
      .pack(context, [&](Index row, const GroupedRow& to) {
        const std::byte* const panel = from.panel_of(rows.begin + row);
        const Index column = (rows.begin + row) % tile::panel_width;
        for (Index group = 0; const i32 header : headers) {
          std::copy_n(panel + header + column * scale_bytes, scale_bytes,
                      to.scales + group * scale_bytes);
          if (from.decoder->zero_points)
            to.zero_points[group] =
                static_cast<u8>(panel[header + tile::panel_width * scale_bytes + column]);
          ++group;
        }
        std::vector<u8> codes(static_cast<std::size_t>(from.depth.size));
        for (std::size_t k = 0; k < codes.size(); k += formats::unit_depth)
          from.decoder->get_codes(panel + from.sites[k / Site::depth].block, column, &codes[k]);
        std::transform(places.begin(), places.end(), to.codes,
                       [&](i32 k) { return codes[static_cast<std::size_t>(k)]; });
      });
}

}  // namespace tilewright::detail
