# Each case of wrong_compositions.cpp must fail with one error, which has its sentence. The headers are
# compiled once for them all.
set(compiler ${CMAKE_CXX_COMPILER} -std=c++20 -I${PROJECT_SOURCE_DIR}/include)
set(headers ${CMAKE_CURRENT_BINARY_DIR}/every_header.hpp)
file(CONFIGURE OUTPUT ${headers} CONTENT
  "#include \"tilewright/aicore.hpp\"\n#include \"tilewright/distributed.hpp\"\n")
add_test(NAME headers_for_wrong_compositions COMMAND ${compiler} -x c++-header ${headers} -o ${headers}.gch)
set_tests_properties(headers_for_wrong_compositions PROPERTIES FIXTURES_SETUP compiled_headers)

function(tilewright_wrong_composition case sentence)
  # clang discards a class whose assertion fails, and then misses its members: its first error
  # counts. The other cases go without the flag, with which clang 14 can crash.
  if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND case MATCHES "^(ELEMENT|STAGES|VARIANT)$")
    list(APPEND compiler -Wfatal-errors)
  endif()
  add_test(NAME wrong_${case}
    COMMAND ${compiler} -fsyntax-only -include ${headers} -DWRONG_${case}
            ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/wrong_compositions.cpp)
  set_tests_properties(wrong_${case} PROPERTIES FIXTURES_REQUIRED compiled_headers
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
tilewright_wrong_composition(CHIP_OPERATOR "Only Gemm, GroupedGemm and launch take a chip")
