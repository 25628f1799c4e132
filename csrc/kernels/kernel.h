#pragma once

#include <variant>

#include "kernels/copy_tokens.h"
#include "kernels/copy_units.h"
#include "kernels/fill_tables.h"

namespace kvpool::kernels {

using Kernel = std::variant<FillTables, CopyTokens, CopyUnits>;

}  // namespace kvpool::kernels
