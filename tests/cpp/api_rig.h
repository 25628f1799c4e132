// What the tests of the public C++ header share.
#pragma once

#include <doctest/doctest.h>
#include <kvpool/kvpool.h>

namespace api {

using Kind = kvpool::OwnershipError::Kind;
using kvpool::Lease, kvpool::Owner, kvpool::Pin, kvpool::Usage;

struct Books {
  std::vector<std::string> logged;
  kvpool::Ledger ledger{[this](const std::string& message) { logged.push_back(message); }};
  kvpool::Pool kv = ledger.kv_pool("kv", 8, 4), rows = ledger.slot_pool("rows", 1);
  Owner a = ledger.owner("a"), b = ledger.owner("b");

  Lease alloc(const Owner& owner, int64_t tokens) { return ledger.alloc(owner, {{kv, tokens}})[0]; }
};

template <class Error = kvpool::OwnershipError>
Error thrown(const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    return error;
  }
  throw std::runtime_error("nothing was thrown");
}

inline std::string refusal(const std::function<void()>& call) {
  return thrown<std::invalid_argument>(call).what();
}

inline bool says(const std::string& text, const std::string& part) {
  return text.find(part) != text.npos;
}

}  // namespace api
