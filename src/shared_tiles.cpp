#define TILEWRIGHT_SHARED template
#include "shared_tiles.hpp"
