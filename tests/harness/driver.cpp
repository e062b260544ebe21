// A libcuda.so.1 that hands each call, with its first five arguments, to driver.py.
#define FORWARD(name)                                \
  int name(long a, long b, long c, long d, long e) { \
    const long arguments[] = {a, b, c, d, e};        \
    return answer(#name, arguments);                 \
  }

extern "C" {
int (*answer)(const char* name, const long* arguments);
CALLS
}
