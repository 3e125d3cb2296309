// Runs kernel calls for emulated.py. They and their memory lie in a file that both map.

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>

int main(int, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  if (!library) return std::fprintf(stderr, "%s\n", dlerror());
  const auto supports = reinterpret_cast<int (*)(const char*)>(dlsym(library, "hotshoe_supports"));
  const auto columns = reinterpret_cast<int (*)()>(dlsym(library, "hotshoe_panel_columns"));
  const auto open_context = reinterpret_cast<void* (*)(int)>(dlsym(library, "hotshoe_open"));
  const auto close_context = reinterpret_cast<void (*)(void*)>(dlsym(library, "hotshoe_close"));
  const auto run = reinterpret_cast<const char* (*)(void*, void*, int64_t, void*)>(dlsym(library, "hotshoe_run"));

  const int file = open(arguments[2], O_RDWR);
  void* memory = mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  const auto has_arithmetic = reinterpret_cast<int (*)(int64_t)>(dlsym(library, "hotshoe_has_arithmetic"));
  int storages = 0;
  for (int storage = 0; storage < 31; ++storage) storages |= has_arithmetic(storage) << storage;
  std::printf("%ld %d %d %d %d %d\n", reinterpret_cast<long>(memory), columns(), storages, supports("neon-dot"),
              supports("neon-i8mm"), supports("neon-bf16"));
  for (int threads; std::fflush(stdout), std::scanf("%d", &threads) == 1;) {
    void* context = open_context(threads);
    const char* message = run(context, memory, 1, nullptr);
    close_context(context);
    std::puts(message ? message : "");
  }
}
