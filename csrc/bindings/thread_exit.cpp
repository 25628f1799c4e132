// Before 3.14, Python ends a daemon thread that wants the interpreter lock during shutdown with
// pthread_exit. That unwinds the stack: through a binding it would drop references without the
// lock, and then abort the process at nanobind's noexcept dispatcher. A binding can lose the lock
// wherever Python code or the collector runs, so no guard at a call would cover them all. Instead
// the linker sends this module's unwinding here first, and such a thread sleeps, as it does
// in 3.14.
#include <unistd.h>
#include <unwind.h>

#include "bindings/errors.h"

extern "C" {

_Unwind_Reason_Code __real___gxx_personality_v0(int, _Unwind_Action, _Unwind_Exception_Class,
                                                _Unwind_Exception*, _Unwind_Context*);

[[gnu::used]] _Unwind_Reason_Code __wrap___gxx_personality_v0(int version, _Unwind_Action actions,
                                                              _Unwind_Exception_Class kind,
                                                              _Unwind_Exception* exception,
                                                              _Unwind_Context* context) {
  if ((actions & _UA_FORCE_UNWIND) && kvpool::bindings::finalizing()) {
    for (;;) pause();
  }
  return __real___gxx_personality_v0(version, actions, kind, exception, context);
}
}
