// The running Python frame, read in place. The public route builds a frame object, once for each
// call of the user's function, and that alone costs as much as an allocation.
#pragma once

#include <Python.h>

#if PY_VERSION_HEX < 0x030C0000
#define Py_BUILD_CORE
#include <internal/pycore_frame.h>
#undef Py_BUILD_CORE
#endif

namespace kvpool::bindings {

struct FramePosition {
  PyObject* code;  // borrowed, and not always a code object: compare it, never use it
  int offset;
};

inline FramePosition running_frame() {
#if PY_VERSION_HEX < 0x030D0000
  auto* frame = PyThreadState_Get()->cframe->current_frame;
#else
  auto* frame = PyThreadState_Get()->current_frame;
#endif
  if (!frame) return {Py_None, 0};
#if PY_VERSION_HEX < 0x030C0000
  return {reinterpret_cast<PyObject*>(frame->f_code),
          _PyInterpreterFrame_LASTI(frame) * int(sizeof(_Py_CODEUNIT))};
#else
  PyObject* code = PyUnstable_InterpreterFrame_GetCode(frame);
  Py_DECREF(code);
  if (!PyCode_Check(code)) return {Py_None, 0};
  return {code, PyUnstable_InterpreterFrame_GetLasti(frame)};
#endif
}

}  // namespace kvpool::bindings
