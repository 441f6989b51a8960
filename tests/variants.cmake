# Programs that have their own copy of the operators. They are unoptimised, which also shows that
# vectors pass rightly between functions that are not inlined.
function(tilewright_variant program)
  cmake_parse_arguments(PARSE_ARGV 1 given "" "DEFINE" "FLAGS")
  add_executable(${program})
  tilewright_add_operators(${program})
  tilewright_unit(${program} cases ${case_sources})
  tilewright_unit(${program} operators ${operator_sources})
  target_link_libraries(${program} PRIVATE test_support)
  target_compile_definitions(${program} PRIVATE ${given_DEFINE})
  target_compile_options(${program} PRIVATE -O0 -Wno-psabi -Wno-ignored-attributes ${given_FLAGS})
  target_link_options(${program} PRIVATE ${given_FLAGS})
  set_target_properties(${program} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endfunction()

# The sanitizers' quick subsets, on the portable target. The presets asan and tsan run everything.
tilewright_variant(address_tests DEFINE TILEWRIGHT_PORTABLE_ONLY
                   FLAGS -fsanitize=address,undefined -fno-sanitize-recover=all)
tilewright_unit(address_tests fuzz ${fuzz_sources})
target_link_options(address_tests PRIVATE ${counted_allocations})
tilewright_test(under_address_sanitizer address_tests UNDER ${fixed_addresses} EFFORT 0.25
                SKIP Ops/Products.*)

tilewright_variant(thread_tests DEFINE TILEWRIGHT_PORTABLE_ONLY FLAGS -fsanitize=thread)
tilewright_unit(thread_tests host ${host_sources})
tilewright_unit(thread_tests ranks ${rank_sources})
target_link_libraries(thread_tests PRIVATE OpenMP::OpenMP_CXX)
tilewright_test(under_thread_sanitizer thread_tests UNDER ${fixed_addresses} EFFORT 0.25
  SKIP "${beyond_thread_sanitizer}:Ops/Products.*:Ops/LowPrecision.*:EdgeCases.*:*Past32Bits*")

if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64") # The targets past AVX2, whatever this CPU has.
  tilewright_variant(stand_in_tests DEFINE TILEWRIGHT_X86_STAND_IN="support/x86_stand_in.hpp")
  tilewright_unit(stand_in_tests tiles ${tile_sources})
  tilewright_test(targets_through_stand_in stand_in_tests EXPECTED_ISA amx EFFORT 0.1
                  SKIP */avx2_*:*/portable_*)
endif()
