// Building messages, all of it off the fast paths.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

#include "core/base/types.h"

namespace kvpool::core {

template <class... Parts>
[[gnu::cold, gnu::noinline]] std::string text(const Parts&... parts) {
  std::string out;
  auto append = [&out](const auto& part) {
    if constexpr (std::is_integral_v<std::decay_t<decltype(part)>>) {
      out += std::to_string(part);
    } else {
      out += part;
    }
  };
  (append(parts), ...);
  return out;
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void bad_argument(Parts... parts) {
  throw std::invalid_argument(text(parts...));
}

inline void require_count(const char* name, int64_t count) {
  if (uint64_t(count) > uint64_t(kMaxCount)) [[unlikely]] {
    bad_argument(name, " must be from 0 to 2**48, got ", count);
  }
}

inline int64_t within(const char* name, int64_t value, int64_t least, int64_t most) {
  if (value < least || value > most)
    bad_argument(name, " must be from ", least, " to ", most, ", got ", value);
  return value;
}

// "1 page", "63 pages".
std::string counted(int64_t count, std::string_view noun);

// A user's text, shortened and with unprintable characters escaped, so that it cannot forge or
// reorder the lines of a report, drive a terminal, or fail to encode.
std::string printable(std::string_view raw);
std::string quoted(std::string_view raw);

}  // namespace kvpool::core
