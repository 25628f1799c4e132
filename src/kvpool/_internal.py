"""What kvpool's subpackages may ask of the books beyond the public calls. It is not for users.

`help()` describes each. docs/architecture.md says what else a subpackage may import.
"""

from kvpool._errors import describe_reason
from kvpool._journal import Violation, unlist
from kvpool._native import (
    COMPILER,
    Pool,
    ShadowLease,
    ShadowPool,
    UnitPool,
    backdate,
    cache_beside,
    cuts,
    deal,
    first_stray,
    here,
    holders_of,
    inherit,
    is_keyed,
    is_outdated,
    is_pinned,
    journal,
    keepers,
    ledger_of,
    mark_library,
    on_acquire,
    pack_ids,
    pages_beside,
    pin_to_fill,
    require_live,
    require_sendable,
    salt_of,
    skip_to_window,
    spoil,
    state,
    states_beside,
    story_of,
    take_changes,
    unit_of,
    violate,
)
