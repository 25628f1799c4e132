// Owners and pins: the two things that become orphans when they are dropped.
#include "api/state.h"

namespace kvpool {
using namespace detail;

namespace {

template <class Record>
void drop(LedgerState& ledger, core::Ref<Record>& record) noexcept {
  if (!record) return;
  std::string message;
  {
    Lock lock(ledger.mutex);
    if constexpr (std::is_same_v<Record, core::Owner>) record->handle = nullptr;
    try {
      if (auto orphan = ledger.books.drop(*record, core::Site::unknown)) message = story(*orphan);
    } catch (const std::bad_alloc&) {
      // There is no memory to log with; `check` still reports it.
    }
    record = {};
  }
  if (!message.empty()) ledger.warn(message);
}

}  // namespace

OwnerState::~OwnerState() { drop(*ledger, record); }
PinState::~PinState() { drop(*ledger, record); }

std::string Owner::id() const { return state_of(*this, "owner").record->name.text; }

bool Owner::ended() const {
  OwnerState& self = state_of(*this, "owner");
  return self.ledger->locked([&] { return self.record->ended(); });
}

std::string Owner::reason() const {
  OwnerState& self = state_of(*this, "owner");
  return self.ledger->locked([&] { return self.reason; });
}

bool Owner::retire(std::string reason, Site site) const {
  OwnerState& self = state_of(*this, "owner");
  return self.ledger->locked([&] {
    if (!self.ledger->books.retire(*self.record, pack(site))) return false;
    self.reason = std::move(reason);
    return true;
  });
}

void Owner::close(Site site) const {
  OwnerState& self = state_of(*this, "owner");
  self.ledger->locked([&] { self.ledger->books.close(*self.record, pack(site)); });
}

bool Pin::released() const {
  PinState& self = state_of(*this, "pin");
  return self.ledger->locked([&] { return self.record->released; });
}

void Pin::release(Site site) const {
  PinState& self = state_of(*this, "pin");
  self.ledger->locked([&] { self.ledger->books.release(*self.record, pack(site)); });
}

}  // namespace kvpool
