#pragma once

#include "bindings/convert.h"
#include "bindings/errors.h"

namespace kvpool::bindings {

// From `(device, driver, ask, planes, storages)`.
runtime::Tensors to_tensors(nb::handle memory);

[[gnu::flatten]] inline nb::object alloc(UnitPoolHandle& self, nb::handle owner_object,
                                         int64_t tokens, bool zero) {
  LedgerHandle& ledger = self.ledger;
  core::Site site = caller(ledger);
  OwnerHandle& owner = to_owner(owner_object);
  return acquiring(ledger, self.pool, [&] {
    return wrap(ledger.books.alloc(*owner.record, {&self.units(), tokens, zero}, site));
  });
}

}  // namespace kvpool::bindings
