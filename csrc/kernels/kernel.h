#pragma once

#include <variant>

#include "kernels/copy_tokens.h"
#include "kernels/copy_units.h"
#include "kernels/fill_tables.h"
#include "kernels/inspect.h"

namespace kvpool::kernels {

using Kernel = std::variant<FillTables, CopyTokens, CopyUnits, Inspect>;

}  // namespace kvpool::kernels
