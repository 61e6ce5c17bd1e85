/* Prints the offsets in the headers of one CPython, under the names that the unwinder's Layout has for them. */

#define Py_BUILD_CORE 1
#include <Python.h>
#include <frameobject.h>
#include <stddef.h>
#if PY_MINOR_VERSION >= 14
#include <internal/pycore_interpframe_structs.h>
#elif PY_MINOR_VERSION >= 11
#include <internal/pycore_frame.h>
#endif

#define NUMBER(name, number) printf(#name " %zu\n", (size_t)(number))
#define OFFSET(name, type, member) NUMBER(name, offsetof(type, member))

int main(void)
{
    NUMBER(minor_version, PY_MINOR_VERSION);
    NUMBER(object_size, sizeof(PyObject));
    NUMBER(ascii_size, sizeof(PyASCIIObject));
    NUMBER(compact_size, sizeof(PyCompactUnicodeObject));
    OFFSET(thread_id, PyThreadState, thread_id);
    OFFSET(first_line, PyCodeObject, co_firstlineno);
    OFFSET(file, PyCodeObject, co_filename);
#if PY_MINOR_VERSION <= 10
    OFFSET(frame, PyThreadState, frame);
    OFFSET(previous, PyFrameObject, f_back);
    OFFSET(code, PyFrameObject, f_code);
    OFFSET(instruction, PyFrameObject, f_lasti);
    OFFSET(name, PyCodeObject, co_name);
#else
    OFFSET(previous, _PyInterpreterFrame, previous);
    OFFSET(name, PyCodeObject, co_qualname);
    OFFSET(lines, PyCodeObject, co_linetable);
    OFFSET(first_traceable, PyCodeObject, _co_firsttraceable);
    OFFSET(code_size, PyCodeObject, co_code_adaptive);
#endif
#if PY_MINOR_VERSION == 11 || PY_MINOR_VERSION == 12
    OFFSET(cframe, PyThreadState, cframe);
    OFFSET(frame, _PyCFrame, current_frame);
    OFFSET(code, _PyInterpreterFrame, f_code);
    OFFSET(instruction, _PyInterpreterFrame, prev_instr);
#elif PY_MINOR_VERSION >= 13
    OFFSET(frame, PyThreadState, current_frame);
    OFFSET(code, _PyInterpreterFrame, f_executable);
    OFFSET(instruction, _PyInterpreterFrame, instr_ptr);
#endif
#if PY_MINOR_VERSION == 11
    OFFSET(entry_mark, _PyInterpreterFrame, is_entry);
#elif PY_MINOR_VERSION >= 12
    OFFSET(identifying, PyCodeObject, co_version);
    OFFSET(entry_mark, _PyInterpreterFrame, owner);
#endif
#if PY_MINOR_VERSION >= 14 && defined(Py_GIL_DISABLED)
    OFFSET(copy_index, _PyInterpreterFrame, tlbc_index);
    OFFSET(copies, PyCodeObject, co_tlbc);
#endif
    return 0;
}
