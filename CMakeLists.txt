cmake_minimum_required(VERSION 3.21)
project(meta_backend_kernels C)
include(CheckCCompilerFlag)

option(MB_SANITIZE "Build with AddressSanitizer" OFF)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(csrc ${CMAKE_CURRENT_SOURCE_DIR}/meta_backend/backends/cpu/csrc)

# One library per instruction set, chosen at run time, so a wheel runs on any CPU of its architecture.
function(add_kernels isa)
  cmake_parse_arguments(arg "" "" "SOURCES;FLAGS" ${ARGN})
  set(sources attention.c blas.c chain.c conv.c cpu.c engine_f32.c epilogue.c image_conv.c matmul.c rows.c
              signal.c tensors.c winograd.c ${arg_SOURCES})
  list(TRANSFORM sources PREPEND ${csrc}/)
  add_library(${isa} MODULE ${sources})
  set_target_properties(${isa} PROPERTIES PREFIX kernels_ SUFFIX .so)
  target_compile_options(${isa} PRIVATE -O3 -Wall -Wextra -ffp-contract=fast -fno-math-errno -fno-strict-aliasing
                                        ${arg_FLAGS})
  target_link_libraries(${isa} PRIVATE m)
  if(MB_SANITIZE)
    target_compile_options(${isa} PRIVATE -Og -g1 -fsanitize=address)
    target_link_options(${isa} PRIVATE -fsanitize=address)
  endif()
  install(TARGETS ${isa} LIBRARY DESTINATION meta_backend/backends/cpu)
endfunction()

add_kernels(generic)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  set(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx2 SOURCES engine_int8.c engine_int16.c FLAGS ${avx2})
  add_kernels(avx512 SOURCES engine_int8.c FLAGS ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  check_c_compiler_flag(-mamx-bf16 HAS_AMX_FLAG)
  if(HAS_AMX_FLAG AND CMAKE_SYSTEM_NAME STREQUAL Linux)
    target_sources(avx512 PRIVATE ${csrc}/engine_bf16.c)
    target_compile_definitions(avx512 PRIVATE MB_BF16)
    set_source_files_properties(${csrc}/engine_bf16.c PROPERTIES COMPILE_OPTIONS "-mavx512bf16;-mamx-tile;-mamx-bf16")
  endif()
endif()
