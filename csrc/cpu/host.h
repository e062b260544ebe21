// What the kernels borrow from torch and from Python. They get these functions as pointers, and so
// link against neither. lswm_kernels/runtime/cpu.py fills this in.
#pragma once

#include <cstdint>

#ifdef _WIN32
#define LSWM_EXPORT __declspec(dllexport)
#else
#define LSWM_EXPORT __attribute__((visibility("default")))
#endif

extern "C" {

struct LswmHost {
  // torch_parallel_for; null keeps the work on the calling thread.
  int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain,
                          void (*body)(int64_t begin, int64_t end, void* context), void* context);
  // PyEval_SaveThread and PyEval_RestoreThread
  void* (*release_gil)();
  void (*acquire_gil)(void* thread_state);
  // PyErr_CheckSignals; null off the main thread, where Python handles no signals.
  int (*check_signals)();
};

// What every entry point returns. After kLswmInterrupted, a Python exception is pending.
enum LswmStatus { kLswmDone, kLswmOutOfMemory, kLswmInterrupted };
}
