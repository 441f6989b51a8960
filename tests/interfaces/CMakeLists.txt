set(headers ${PROJECT_SOURCE_DIR}/include/tilewright)
set(here ${CMAKE_CURRENT_SOURCE_DIR})

add_executable(c_tests c_test.cpp)
target_link_libraries(c_tests PRIVATE tilewright::c tilewright::ops tilewright_gtest)
target_compile_options(c_tests PRIVATE -O0 -Wno-psabi)
tilewright_test(c_interface c_tests)

add_library(blas_cases OBJECT blas_test.cpp)
target_include_directories(blas_cases PRIVATE ${include_folder})
target_compile_features(blas_cases PRIVATE cxx_std_20)
target_link_libraries(blas_cases PUBLIC tilewright_gtest)
add_executable(blas_tests)
target_link_libraries(blas_tests PRIVATE blas_cases tilewright::blas)
tilewright_test(blas_linked blas_tests)
# The plain loop would give the same numbers.
set_tests_properties(blas_linked PROPERTIES FAIL_REGULAR_EXPRESSION "slow loop")
tilewright_test(blas_with_a_bad_setting blas_tests ONLY *Right*:*Lapack*)
set_tests_properties(blas_with_a_bad_setting PROPERTIES ENVIRONMENT TILEWRIGHT_NUM_THREADS=many
  PASS_REGULAR_EXPRESSION "slow loop, because TILEWRIGHT_NUM_THREADS.*PASSED  . 2 tests")

if(CMAKE_CXX_FLAGS MATCHES "-fsanitize") # A sanitizer has exports of its own, and must be loaded first.
  return()
endif()

add_test(NAME c_exports COMMAND ${here}/exports.sh $<TARGET_FILE:tilewright_c> ${headers}/tilewright.h)
add_test(NAME blas_exports COMMAND ${here}/exports.sh $<TARGET_FILE:tilewright_blas> ${headers}/blas.h)

add_library(other_blas SHARED other_blas.cpp)
add_executable(other_blas_tests)
target_link_libraries(other_blas_tests PRIVATE blas_cases other_blas)
tilewright_test(blas_preloaded other_blas_tests)
set_tests_properties(blas_preloaded PROPERTIES ENVIRONMENT LD_PRELOAD=$<TARGET_FILE:tilewright_blas>
  FAIL_REGULAR_EXPRESSION "slow loop")

find_path(TILEWRIGHT_NETLIB_TESTS xblat3s PATHS /usr/lib/${CMAKE_LIBRARY_ARCHITECTURE}/blas)
add_test(NAME blas_under_netlib
  COMMAND ${here}/netlib.sh ${TILEWRIGHT_NETLIB_TESTS} $<TARGET_FILE:tilewright_blas>)
if(NOT TILEWRIGHT_NETLIB_TESTS)
  set_tests_properties(blas_under_netlib PROPERTIES DISABLED ON)
endif()
