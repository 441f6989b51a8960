#pragma once

#include "tile_statement.hpp"

namespace tilewright::aicore::pto {

/// For each input of a function, whether it is repeated down the rows, and along the columns.
using Broadcasts = std::array<std::array<bool, 2>, 3>;

/// Returns the broadcasts that show in one operation of pipe V. A result of one row hides those
/// down the rows.
Broadcasts broadcasts_of(const Transcript::Operation& operation);

/// Writes an operation of pipe V as PTO's instructions. `scratch` is `Core::reserve_scratch`'s.
/// With `needs_barriers`, each instruction is followed by one, as an A2 does not order them.
void write_vector_operation(TileStatement& statement, const Transcript::Operation& operation,
                            const Broadcasts& broadcasts, const Tile* scratch, bool needs_barriers);

}  // namespace tilewright::aicore::pto
