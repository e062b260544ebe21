// Makes one call of the CPU library in another process: remote_call LIBRARY ENTRY FILE.
//
// FILE holds a count, the indices of that many pointers among the arguments, the arguments, and the
// tensors. A pointer is stored as an offset into the file, on which the kernel works in place.

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <thread>

#include "cpu/host.h"

int32_t on_two_threads(int64_t begin, int64_t end, int64_t, void (*body)(int64_t, int64_t, void*),
                       void* context) {
  const int64_t middle = (begin + end + 1) / 2;
  std::thread other(body, middle, end, context);
  body(begin, middle, context);
  other.join();
  return 0;
}

int main(int, char** argv) {
  using Entry = LswmStatus (*)(const void*, const LswmHost*);
  const auto entry = reinterpret_cast<Entry>(dlsym(dlopen(argv[1], RTLD_NOW), argv[2]));
  const int file = open(argv[3], O_RDWR);
  void* content =
      mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  int64_t* words = static_cast<int64_t*>(content);
  int64_t* arguments = words + 1 + words[0];
  for (int64_t i = 0; i < words[0]; ++i)
    arguments[words[1 + i]] += reinterpret_cast<int64_t>(content);
  const LswmHost host{on_two_threads, []() -> void* { return nullptr; }, [](void*) {}, nullptr};
  return entry(arguments, &host);
}
