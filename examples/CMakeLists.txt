foreach(example attention_backward fused_gemm gated_delta_rule linear_logsumexp new_attention
                new_pattern new_schedule own_main_loop three_targets)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE tilewright::headers)
endforeach()
foreach(example lora_linear new_format ready_operator tutorial)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE tilewright::ops)
endforeach()

# consumer/ and extension/ are projects of their own, which scripts/test_install builds. These
# targets are never built: they give editors and the linter a compile command for each file.
add_library(consumer_sources OBJECT EXCLUDE_FROM_ALL
  consumer/composed.cpp consumer/ready.cpp consumer/simulated.cpp)
target_link_libraries(consumer_sources PRIVATE tilewright::headers)
if(TILEWRIGHT_PYTHON)
  add_library(extension_sources OBJECT EXCLUDE_FROM_ALL extension/mish.cpp)
  target_link_libraries(extension_sources PRIVATE tilewright::headers nanobind-static)
endif()

if(TILEWRIGHT_TESTS)
  # Those whose products are small compile in half the time unoptimised.
  set(programs attention_backward gated_delta_rule linear_logsumexp lora_linear)
  foreach(example new_attention new_pattern new_schedule own_main_loop tutorial ${programs})
    target_compile_options(${example} PRIVATE -O0 -Wno-psabi)
  endforeach()
  target_compile_options(three_targets PRIVATE -O1 -Wno-psabi)

  # A tile program needs only a tag to run on a chip.
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS linear_logsumexp.cpp)
  file(READ linear_logsumexp.cpp source)
  string(REPLACE "tilewright/device/launch.hpp" "tilewright/aicore.hpp" source "${source}")
  string(REPLACE "tw::launch(" "tw::launch<tw::arch::AtlasA2>(" source "${source}")
  file(GENERATE OUTPUT logsumexp_on_chip.cpp CONTENT "${source}")
  add_executable(logsumexp_on_chip ${CMAKE_CURRENT_BINARY_DIR}/logsumexp_on_chip.cpp)
  target_include_directories(logsumexp_on_chip PRIVATE .)
  target_link_libraries(logsumexp_on_chip PRIVATE tilewright::headers)
  target_compile_options(logsumexp_on_chip PRIVATE -O0 -Wno-psabi)
  set_target_properties(logsumexp_on_chip PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  add_test(NAME example_logsumexp_on_chip COMMAND logsumexp_on_chip 20 1100 40)

  add_test(NAME tutorial_page
    COMMAND ${CMAKE_COMMAND} -Dpage=docs/tutorial.md -Dsource=examples/tutorial.cpp -Dlanguage=cpp
            -Dprogram=$<TARGET_FILE:tutorial> -P tests/page_test.cmake
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  add_test(NAME new_operator_page
    COMMAND ${CMAKE_COMMAND} -Dpage=docs/new_operator.md -Dsource=examples/linear_logsumexp.cpp
            -Dlanguage=cpp -P tests/page_test.cmake
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  add_test(NAME c_page
    COMMAND ${CMAKE_COMMAND} -Dpage=docs/c.md -Dsource=examples/consumer/from_c.c -Dlanguage=c
            -P tests/page_test.cmake
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  foreach(example fused_gemm ${programs}) # These check their own results.
    add_test(NAME example_${example} COMMAND ${example})
  endforeach()
  add_test(NAME example_new_attention COMMAND new_attention)
  set_tests_properties(example_new_attention PROPERTIES PASS_REGULAR_EXPRESSION "= \\[1.00, 2.00, 6.82\\]")
  add_test(NAME example_new_format COMMAND new_format)
  set_tests_properties(example_new_format PROPERTIES PASS_REGULAR_EXPRESSION "= -256")
  add_test(NAME example_new_pattern COMMAND new_pattern)
  set_tests_properties(example_new_pattern PROPERTIES
    PASS_REGULAR_EXPRESSION "1 2 11 12, all-to-all 1 11\n.* 2 4 22 24, all-to-all 4 24\n")
  add_test(NAME example_new_schedule COMMAND new_schedule)
  add_test(NAME example_own_main_loop COMMAND own_main_loop)
  set_tests_properties(example_own_main_loop PROPERTIES PASS_REGULAR_EXPRESSION "last = 300,.*\nrace in L0C")
  add_test(NAME example_three_targets COMMAND three_targets)
  set_tests_properties(example_three_targets PROPERTIES
    PASS_REGULAR_EXPRESSION "CPU +mean 0.3270\n.*A2 +mean 0.3270.*950 +mean 0.3270")
  add_test(NAME example_ready_operator COMMAND ready_operator)
  set_tests_properties(example_ready_operator PROPERTIES PASS_REGULAR_EXPRESSION "= \\[0, 6.5\\]")
endif()
