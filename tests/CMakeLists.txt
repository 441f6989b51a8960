# A cross build compiles GoogleTest from the sources that Debian's package ships.
if(CMAKE_CROSSCOMPILING)
  set(BUILD_GMOCK OFF)
  set(INSTALL_GTEST OFF)
  add_subdirectory(/usr/src/googletest googletest EXCLUDE_FROM_ALL)
  target_compile_options(gtest PRIVATE -w -O0)
  add_library(tilewright_gtest ALIAS gtest_main)
else()
  find_package(GTest REQUIRED)
  add_library(tilewright_gtest ALIAS GTest::gtest_main)
endif()

# ThreadSanitizer cannot start under some kernels' address randomisation.
execute_process(COMMAND setarch -R true RESULT_VARIABLE refused ERROR_QUIET)
if(refused EQUAL 0)
  set(fixed_addresses setarch -R)
endif()

# ThreadSanitizer does not see OpenMP's barriers, or follow threads that start after a fork, and it needs
# more of a thread's stack than we do.
set(beyond_thread_sanitizer
  "*Fork*:*ParallelRegion*:*OpenMp*:*/openmp:*EveryExecutorGivesTheSameBits*:*WithinTheDocumentedStack")

# qemu keeps a record of each page that was ever mapped, and these map terabytes.
set(beyond_qemu "*ReachesOffsetsPast32Bits*")

# Runs a GoogleTest program, perhaps UNDER a launcher. EFFORT scales the numbers of seeded trials.
function(tilewright_test name program)
  cmake_parse_arguments(PARSE_ARGV 2 given "" "ONLY;SKIP;EFFORT;EXPECTED_ISA" "UNDER")
  if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=thread")
    set(given_UNDER ${fixed_addresses} ${given_UNDER})
    string(APPEND given_SKIP ":${beyond_thread_sanitizer}")
  endif()
  if(NOT given_ONLY)
    set(given_ONLY "*")
  endif()
  add_test(NAME ${name} COMMAND ${given_UNDER} $<TARGET_FILE:${program}> --gtest_brief=1
                                "--gtest_filter=${given_ONLY}-${given_SKIP}")
  foreach(setting EFFORT EXPECTED_ISA)
    if(given_${setting})
      set_property(TEST ${name} APPEND PROPERTY ENVIRONMENT TILEWRIGHT_TEST_${setting}=${given_${setting}})
    endif()
  endforeach()
endfunction()

# The references are optimised in every build, as they would take most of its time.
add_library(test_support STATIC)
tilewright_unit(test_support support support/matrix.cpp support/reference.cpp)
target_include_directories(test_support PUBLIC .)
target_compile_options(test_support PRIVATE -O2)
target_link_libraries(test_support PUBLIC tilewright::headers tilewright_gtest)

set(case_sources
  cases/attention.cpp cases/distributed.cpp cases/feed_forward.cpp cases/parts.cpp cases/products.cpp
  cases/recurrent.cpp cases/rows.cpp)
add_library(test_cases STATIC)
tilewright_unit(test_cases cases ${case_sources})
target_link_libraries(test_cases PUBLIC test_support tilewright::ops)

# Tests of code that differs from target to target. Each runs on every target that it finds.
set(operator_sources
  fuzz/indices_test.cpp ops/batch_invariant_test.cpp ops/edge_cases_test.cpp
  ops/every_operator_test.cpp ops/products_test.cpp ops/quantized_test.cpp
  ops/schedules_test.cpp ops/transformer_test.cpp)
set(tile_sources
  arch/vector_test.cpp epilogue/epilogue_test.cpp ops/bf16_units_test.cpp tile/multiply_test.cpp
  tile/vector_math_test.cpp)
add_executable(target_tests)
tilewright_unit(target_tests operators ${operator_sources})
tilewright_unit(target_tests tiles ${tile_sources})
target_link_libraries(target_tests PRIVATE test_cases)
if(CMAKE_CROSSCOMPILING)
  tilewright_test(targets target_tests UNDER ${CMAKE_CROSSCOMPILING_EMULATOR} EXPECTED_ISA neon_bf16
                  EFFORT 0.1 SKIP ${beyond_qemu})
  tilewright_test(targets_on_armv8_0 target_tests UNDER ${CMAKE_CROSSCOMPILING_EMULATOR} -cpu cortex-a53
                  EXPECTED_ISA neon ONLY Targets.*:*/neon_auto)
  return()
endif()
tilewright_test(targets target_tests)

# The ready operators among threads, without memory, and on hostile input.
find_package(OpenMP REQUIRED)
set(host_sources block/panel_ring_test.cpp ops/engine_test.cpp ops/host_test.cpp
  ops/sample_test.cpp runtime/executor_test.cpp runtime/interrupt_test.cpp)
set(fuzz_sources
  fuzz/loaders_test.cpp fuzz/tuning_file_test.cpp ops/graph_test.cpp ops/memory_test.cpp
  support/allocations.cpp)
set(counted_allocations "LINKER:--wrap=mmap,--wrap=_Znwm")
add_executable(host_tests)
tilewright_unit(host_tests host ${host_sources})
tilewright_unit(host_tests fuzz ${fuzz_sources})
target_link_libraries(host_tests PRIVATE test_cases OpenMP::OpenMP_CXX)
target_link_options(host_tests PRIVATE ${counted_allocations})
tilewright_test(host host_tests)

# Compositions, and the layers that have no vectors.
add_executable(layer_tests)
tilewright_unit(layer_tests layers
  layers_test.cpp core/element_test.cpp core/overlap_test.cpp core/tensor_test.cpp device/gemm_test.cpp
  device/own_parts_test.cpp device/parts_test.cpp device/planner_test.cpp device/transformer_test.cpp
  runtime/topology_test.cpp schedule/clusters_test.cpp schedule/schedule_test.cpp)
target_link_libraries(layer_tests PRIVATE test_support tilewright::ops OpenMP::OpenMP_CXX)
target_compile_definitions(layer_tests PRIVATE TILEWRIGHT_HEADERS="${PROJECT_SOURCE_DIR}/include/tilewright")
tilewright_test(layers layer_tests)

add_executable(program_tests)
tilewright_unit(program_tests programs
  device/launch_test.cpp device/pages_test.cpp device/reductions_test.cpp device/tile_operations_test.cpp)
target_link_libraries(program_tests PRIVATE test_support tilewright::ops)
tilewright_test(tile_programs program_tests)

add_executable(aicore_tests)
tilewright_unit(aicore_tests aicore_tests aicore/gemm_test.cpp aicore/launch_test.cpp
  aicore/program_test.cpp aicore/emit_composition_test.cpp)
tilewright_unit(aicore_tests aicore_faults aicore/faults_test.cpp)
target_link_libraries(aicore_tests PRIVATE test_support tilewright::aicore)
tilewright_test(aicore aicore_tests)

# It is a program of its own, or the linker would take the unoptimised model of the last.
add_executable(emit_tests)
tilewright_unit(emit_tests emit aicore/emit_test.cpp aicore/emit_attention_test.cpp
  aicore/emit_program_test.cpp)
target_link_libraries(emit_tests PRIVATE test_support tilewright::aicore)
target_compile_definitions(emit_tests PRIVATE TILEWRIGHT_EMITTED="${CMAKE_CURRENT_BINARY_DIR}/emitted")
tilewright_test(emit emit_tests)

# These only call the optimised library, or have small products. They compile in half the time so.
foreach(target test_cases host_tests program_tests aicore_tests)
  target_compile_options(${target} PRIVATE -O0 -Wno-psabi)
endforeach()

set(rank_sources comm/launchers_test.cpp comm/transport_test.cpp device/distributed_test.cpp)
if(TILEWRIGHT_VARIANT_TESTS)
  include(variants.cmake)
else()
  add_executable(rank_tests)
  tilewright_unit(rank_tests ranks ${rank_sources})
  target_link_libraries(rank_tests PRIVATE test_support)
  tilewright_test(ranks rank_tests)
endif()

add_subdirectory(interfaces)
if(CMAKE_CXX_FLAGS MATCHES "-fsanitize") # The rest runs others' programs, which are not instrumented.
  return()
endif()

if(TILEWRIGHT_LLAMA_SOURCE)
  add_subdirectory(ggml)
endif()

add_executable(mpi_tests comm/mpi_test.cpp)
target_link_libraries(mpi_tests PRIVATE test_support)
function(tilewright_mpi_test family)
  find_program(TILEWRIGHT_${family} mpirun.${family})
  tilewright_test(transport_on_${family} mpi_tests UNDER ${TILEWRIGHT_${family}} ${ARGN} -n 3)
  if(NOT TILEWRIGHT_${family})
    set_tests_properties(transport_on_${family} PROPERTIES DISABLED ON)
  endif()
endfunction()
tilewright_mpi_test(openmpi --allow-run-as-root --oversubscribe --mca pml ob1 --mca btl tcp,self
                    --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo)
tilewright_mpi_test(mpich -iface lo -genv UCX_TLS sm,self)

if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64") # The same binary, on a CPU that has nothing past SSE3.
  find_program(TILEWRIGHT_QEMU qemu-x86_64 REQUIRED)
  tilewright_test(targets_without_avx target_tests UNDER ${TILEWRIGHT_QEMU} -cpu qemu64
                  EXPECTED_ISA portable EFFORT 0.1 SKIP ${beyond_qemu})
endif()

include(device/wrong_compositions.cmake)
