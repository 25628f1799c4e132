// kvpool's books for a C++ scheduler: who holds which page, state or slot, and what is to be copied
// where. The tensors stay the caller's.
//
// Every class but the errors is a shared handle: copies name the same thing, and keep its ledger
// alive. Any thread may make any call. A call that throws takes and gives up nothing. A bad
// argument, such as an empty (default or moved-from) handle, is a std::invalid_argument.
#pragma once

#include <kvpool/blocks.h>
#include <kvpool/copy_plan.h>
#include <kvpool/errors.h>
#include <kvpool/leases.h>
#include <kvpool/ledger.h>
#include <kvpool/prefix_cache.h>
