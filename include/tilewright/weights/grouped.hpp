#pragma once

#include "tilewright/weights/arrangement.hpp"
#include "tilewright/weights/storage.hpp"

// Packing a format that shares scales, whose groups may have any size and be in any order.

namespace tilewright::detail {

/// One row of weights, for a source to fill.
struct GroupedRow {
  u8* codes;          ///< For each column.
  std::byte* scales;  ///< For each group, in their own type.
  u8* zero_points;    ///< For each group, as codes, if the format has any.
};

/// Packs weights row by row, as the Arrangement of their groups lays them out.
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
        headers_(static_cast<std::size_t>(groups), -1),
        arrangement_(group_of, groups, decoder.group) {
    const std::vector<i32>& order = arrangement_.order;
    storage_.depth = {0, std::ssize(order)};
    for (Index k = 0; k < storage_.k; ++k) in_order_ = in_order_ && nth(order, k) == k;
    if (!in_order_) storage_.order = order;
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

    return std::move(storage_);
  }

 private:
  /// Lays out a panel. Each group's scales come just before its first block.
  void place_sites() {
    std::vector<tile::detail::Site>& sites = storage_.sites;
    const Index header_bytes =
        tile::panel_width * (scale_bytes_ + (storage_.decoder->zero_points ? 1 : 0));
    const auto take = [&](Index bytes) {
      return static_cast<i32>(std::exchange(used_bytes_, used_bytes_ + bytes));
    };
    const auto header = [&](i32 group) {
      i32& offset = nth(headers_, group);
      return offset = offset < 0 ? take(header_bytes) : offset;
    };
    for (const auto& [block, groups] : arrangement_.visits) {
      const std::array scales{header(groups[0]), header(groups[1])};
      if (block == std::ssize(blocks_)) blocks_.push_back(take(storage_.decoder->block_bytes));
      for (const i32 offset : scales) {
        if (!sites.empty() && sites.back().scales != offset)
          storage_.run = std::gcd(storage_.run, std::ssize(sites) * Site::depth);
        sites.push_back({blocks_.back(), offset});
      }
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
    for (const i32* columns = arrangement_.stored.data(); const i32 block : blocks_) {
      std::array<u8, formats::unit_depth> codes;
      const bool whole = in_order_ && columns[codes.size() - 1] >= 0;
      // Padding must decode to zero, because activations with offsets rely on that.
      for (std::size_t i = 0; !whole && i < codes.size(); ++i) {
        codes[i] = columns[i] >= 0 ? from.codes[columns[i]]
                                   : from.zero_points[arrangement_.visits.back().groups[1]];
      }
      storage_.decoder->set_codes(panel + block, column,
                                  whole ? from.codes + *columns : codes.data());
      columns += codes.size();
    }
  }

  WeightStorage storage_;
  Index scale_bytes_;
  std::vector<i32> headers_;  // Where each group's scales are, or -1 if it has no columns.
  Arrangement arrangement_;
  std::vector<i32> blocks_;
  Index used_bytes_ = 0;
  bool in_order_ = true;
};

/// Reads some columns of packed weights back, as a GroupedPacker takes them.
class GroupedReader {
  using Site = tile::detail::Site;

 public:
  /// It borrows the weights. The groups are numbered in the order in which they are stored.
  GroupedReader(const block::detail::QuantizedSource& from, Range columns)
      : from_(from), places_(static_cast<std::size_t>(columns.size)), group_of_(places_.size()) {
    std::map<i32, i32> group_at;  // By its header.
    for (i32 k = 0; k < from.weights.depth.size; ++k) {
      const Index column = (from.order.empty() ? k : nth(from.order, k)) - columns.begin;
      if (column < 0 || column >= columns.size) continue;
      const i32 header = from.weights.sites[k / Site::depth].scales;
      const auto [group, is_new] = group_at.try_emplace(header, static_cast<i32>(groups()));
      if (is_new) headers_.push_back(header);
      nth(places_, column) = k;
      nth(group_of_, column) = group->second;
    }
  }

  Index groups() const { return std::ssize(headers_); }
  std::span<const i32> group_of() const { return group_of_; }

  void read(Index row, const GroupedRow& to) const {
    const tile::detail::Encoded& weights = from_.weights;
    const std::byte* const panel = weights.slice({}, {row, 1}).data;
    const Index column = row % tile::panel_width;
    const Index scale_bytes = element_bytes(weights.scale_type);
    for (Index group = 0; const i32 header : headers_) {
      std::copy_n(panel + header + column * scale_bytes, scale_bytes,
                  to.scales + group * scale_bytes);
      if (from_.decoder->zero_points)
        to.zero_points[group] =
            static_cast<u8>(panel[header + tile::panel_width * scale_bytes + column]);
      ++group;
    }
    std::vector<u8> codes(static_cast<std::size_t>(weights.depth.size));
    for (std::size_t k = 0; k < codes.size(); k += formats::unit_depth)
      from_.decoder->get_codes(panel + weights.sites[k / Site::depth].block, column, &codes[k]);
    std::ranges::transform(places_, to.codes, [&](i32 k) { return nth(codes, k); });
  }

 private:
  block::detail::QuantizedSource from_;
  std::vector<i32> places_;  // Where each column lies along a panel.
  std::vector<i32> group_of_;
  std::vector<i32> headers_;
};

/// Copies some rows and columns of weights that share scales, and arranges their groups again.
inline Result<WeightStorage> slice_groups(const WeightStorage& from, Range rows, Range columns,
                                          const Context& context) {
  const GroupedReader reader(from.source({}), columns);
  return GroupedPacker(*from.decoder, rows.size, reader.group_of(), reader.groups(),
                       from.scale_type)
      .pack(context, [&](Index row, const GroupedRow& to) { reader.read(rows.begin + row, to); });
}

}  // namespace tilewright::detail
