// Reading where a sequence's tokens lie. With no `stop`, a range goes as far as it can.
#pragma once

#include <optional>

#include "core/pools/lease.h"

namespace kvpool::core {

// Counted in pages, where the others count tokens.
Units page_range(const Lease& seq, int64_t start, std::optional<int64_t> stop, Site site);
Units committed_pages(const Lease& seq, int64_t start, std::optional<int64_t> stop, Site site);
std::vector<int64_t> locations(const Lease& seq, int64_t start, std::optional<int64_t> stop,
                               Site site);

}  // namespace kvpool::core
