cmake_minimum_required(VERSION 3.20)
project(hotshoe_cpu LANGUAGES NONE)

option(HOTSHOE_SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler was found, so Hotshoe will run on its slower portable ops.")
  return()
endif()
enable_language(CXX)
find_package(Threads REQUIRED)

string(REPLACE "," ";" wanted "$ENV{HOTSHOE_BUILD_KERNELS}")
file(GLOB sources CONFIGURE_DEPENDS csrc/*.cpp)

# One library per instruction set, from the same sources. Linked into one, they would share inline
# functions, and the copy that the linker kept could use instructions that the processor lacks.
function(add_kernels isa)
  # The plainest build, which has no flags, is always made: it finds out what the processor can run.
  if(ARGN AND wanted AND NOT isa IN_LIST wanted)
    return()
  endif()
  add_library(${isa} MODULE ${sources})
  set_target_properties(${isa} PROPERTIES
    PREFIX "kernels_" SUFFIX ".so" CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  target_compile_features(${isa} PRIVATE cxx_std_17)
  # Contraction would let the compiler round one loop differently from its neighbour.
  target_compile_options(${isa} PRIVATE -ffp-contract=off -Wall -Wextra ${ARGN})
  target_link_libraries(${isa} PRIVATE Threads::Threads)
  if(HOTSHOE_SANITIZE)
    target_compile_options(${isa} PRIVATE -fsanitize=address,undefined -fno-sanitize-recover=all -O1 -g1)
    target_link_options(${isa} PRIVATE -fsanitize=address,undefined)
  endif()
  install(TARGETS ${isa} LIBRARY DESTINATION hotshoe_cpu)
endfunction()

set(processor "${CMAKE_SYSTEM_PROCESSOR}")
if(CMAKE_OSX_ARCHITECTURES)
  set(processor "${CMAKE_OSX_ARCHITECTURES}")
endif()
if(processor MATCHES "^(aarch64|arm64)$")
  add_kernels(neon)
  add_kernels(neon-dot -march=armv8.2-a+dotprod)
else()
  add_kernels(baseline)
endif()
if(processor MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mf16c)
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx512 ${avx512})
  add_kernels(avx512-vnni ${avx512} -mavx512vnni)
endif()
