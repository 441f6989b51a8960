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

add_library(test_support STATIC support/matrix.cpp)
target_include_directories(test_support PUBLIC .)
target_link_libraries(test_support PUBLIC tilewright::headers tilewright_gtest)

# Tests of code that differs from target to target. Each runs on every target that it finds.
set(target_sources
  arch/vector_test.cpp epilogue/epilogue_test.cpp ops/bf16_units_test.cpp ops/edge_cases_test.cpp
  ops/products_test.cpp ops/quantized_test.cpp ops/schedules_test.cpp ops/transformer_test.cpp
  tile/multiply_test.cpp tile/vector_math_test.cpp)
add_executable(target_tests)
tilewright_unit(target_tests targets ${target_sources})
target_link_libraries(target_tests PRIVATE test_support tilewright::ops)
add_test(NAME targets COMMAND target_tests --gtest_brief=1)
if(CMAKE_CROSSCOMPILING)
  set_tests_properties(targets PROPERTIES ENVIRONMENT TILEWRIGHT_TEST_EXPECTED_ISA=neon_bf16)
  add_test(NAME targets_on_armv8_0
    COMMAND ${CMAKE_CROSSCOMPILING_EMULATOR} -cpu cortex-a53 $<TARGET_FILE:target_tests> --gtest_brief=1
            --gtest_filter=Targets.*:*/neon_auto)
  set_tests_properties(targets_on_armv8_0 PROPERTIES ENVIRONMENT TILEWRIGHT_TEST_EXPECTED_ISA=neon)
  return()
endif()

find_package(OpenMP REQUIRED)
add_executable(host_tests)
tilewright_unit(host_tests host
  layers_test.cpp block/panel_ring_test.cpp core/element_test.cpp core/overlap_test.cpp
  core/tensor_test.cpp device/gemm_test.cpp device/own_parts_test.cpp
  device/parts_test.cpp device/planner_test.cpp device/transformer_test.cpp
  ops/host_test.cpp runtime/executor_test.cpp runtime/topology_test.cpp schedule/clusters_test.cpp
  schedule/schedule_test.cpp)
target_link_libraries(host_tests PRIVATE test_support tilewright::ops OpenMP::OpenMP_CXX)
target_link_options(host_tests PRIVATE "LINKER:--wrap=mmap,--wrap=_Znwm")
target_compile_definitions(host_tests PRIVATE TILEWRIGHT_HEADERS="${PROJECT_SOURCE_DIR}/include/tilewright")
add_test(NAME host COMMAND host_tests --gtest_brief=1)

# Not optimised, as its products are small: it compiles in half the time.
add_executable(aicore_tests)
tilewright_unit(aicore_tests aicore_tests aicore/gemm_test.cpp aicore/program_test.cpp)
target_link_libraries(aicore_tests PRIVATE test_support)
target_compile_options(aicore_tests PRIVATE -O0 -Wno-psabi)
add_test(NAME aicore COMMAND aicore_tests --gtest_brief=1)

# Ranks as threads. ThreadSanitizer cannot start under some kernels' address randomisation.
add_executable(thread_tests)
tilewright_unit(thread_tests threads comm/transport_test.cpp device/distributed_test.cpp)
target_link_libraries(thread_tests PRIVATE test_support)
target_compile_options(thread_tests PRIVATE -fsanitize=thread -O1)
target_link_options(thread_tests PRIVATE -fsanitize=thread)
execute_process(COMMAND setarch -R true RESULT_VARIABLE refused ERROR_QUIET)
if(refused EQUAL 0)
  set(fixed_addresses setarch -R)
endif()
add_test(NAME ranks_under_thread_sanitizer
  COMMAND ${fixed_addresses} $<TARGET_FILE:thread_tests> --gtest_brief=1)

add_executable(mpi_tests comm/mpi_test.cpp)
target_link_libraries(mpi_tests PRIVATE test_support)
function(tilewright_mpi_test family)
  find_program(TILEWRIGHT_${family} mpirun.${family})
  add_test(NAME transport_on_${family}
    COMMAND ${TILEWRIGHT_${family}} ${ARGN} -n 3 $<TARGET_FILE:mpi_tests> --gtest_brief=1)
  if(NOT TILEWRIGHT_${family})
    set_tests_properties(transport_on_${family} PROPERTIES DISABLED ON)
  endif()
endfunction()
tilewright_mpi_test(openmpi --allow-run-as-root --oversubscribe --mca pml ob1 --mca btl tcp,self
                    --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo)
tilewright_mpi_test(mpich -iface lo -genv UCX_TLS sm,self)

function(tilewright_wrong_composition case sentence)
  add_test(NAME wrong_${case}
    COMMAND ${CMAKE_CXX_COMPILER} -std=c++20 -fsyntax-only -I${PROJECT_SOURCE_DIR}/include
            -DWRONG_${case} ${CMAKE_CURRENT_SOURCE_DIR}/device/wrong_compositions.cpp)
  set_tests_properties(wrong_${case} PROPERTIES
    PASS_REGULAR_EXPRESSION "error: [^\n]*${sentence}" FAIL_REGULAR_EXPRESSION "error: .*error: ")
endfunction()
tilewright_wrong_composition(PART "takes a pipeline policy, a schedule")
tilewright_wrong_composition(OPERAND "b must be a Tensor, an Array or PackedWeights")
tilewright_wrong_composition(EPILOGUE "wrap a lambda")
tilewright_wrong_composition(LAMBDA "needs a generic function")
tilewright_wrong_composition(ELEMENT "takes the element types")
tilewright_wrong_composition(PATTERN "which is no reduction")
tilewright_wrong_composition(STAGES "they would deadlock")
tilewright_wrong_composition(VARIANT "needs one of the hooks")
tilewright_wrong_composition(CHIP_TYPES "A and B of one type")
tilewright_wrong_composition(CHIP_POLICY "On a chip, the pipeline is")
tilewright_wrong_composition(CHIP_OPERATOR "Only Gemm and GroupedGemm run on a chip")

if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  # The same binary, on a CPU that has nothing past SSE3.
  find_program(TILEWRIGHT_QEMU qemu-x86_64 REQUIRED)
  add_test(NAME targets_without_avx
    COMMAND ${TILEWRIGHT_QEMU} -cpu qemu64 $<TARGET_FILE:target_tests> --gtest_brief=1)
  set_tests_properties(targets_without_avx PROPERTIES ENVIRONMENT TILEWRIGHT_TEST_EXPECTED_ISA=portable)

  # The targets past AVX2, whatever this CPU has. Unoptimised, which also shows that vectors pass
  # rightly between functions that are not inlined.
  add_executable(stand_in_tests)
  tilewright_unit(stand_in_tests targets ${target_sources})
  tilewright_add_operators(stand_in_tests)
  target_link_libraries(stand_in_tests PRIVATE test_support)
  target_compile_definitions(stand_in_tests PRIVATE TILEWRIGHT_X86_STAND_IN="support/x86_stand_in.hpp")
  target_compile_options(stand_in_tests PRIVATE -O0 -Wno-psabi -Wno-ignored-attributes)
  set_target_properties(stand_in_tests PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  add_test(NAME targets_through_stand_in
    COMMAND stand_in_tests --gtest_brief=1 --gtest_filter=-*/avx2_*:*/portable_*)
  set_tests_properties(targets_through_stand_in PROPERTIES ENVIRONMENT TILEWRIGHT_TEST_EXPECTED_ISA=amx)
endif()

add_subdirectory(interfaces)
