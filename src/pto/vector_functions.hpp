#pragma once

#include "functions.hpp"
#include "tile_statement.hpp"

namespace tilewright::aicore::pto {

/// Writes an operation of pipe V as PTO's instructions. They may use the bytes `scratch` of UB.
/// With `needs_barriers`, each is followed by one, as an A2 does not order them.
void write_vector_operation(TileStatement& statement, const Transcript::Operation& operation,
                            const Functions& functions, Range scratch, bool needs_barriers);

}  // namespace tilewright::aicore::pto
