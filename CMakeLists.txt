cmake_minimum_required(VERSION 3.21)
project(tilewright VERSION 0.1.0 LANGUAGES CXX)

option(TILEWRIGHT_TESTS "Build the tests" OFF)
option(TILEWRIGHT_EXAMPLES "Build the examples" OFF)
option(TILEWRIGHT_PYTHON "Build the Python extension" OFF)
option(TILEWRIGHT_STRICT "Treat warnings in our own code as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)

# Users build compositions at -O2, so that is where the library is tuned and measured.
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

if(TILEWRIGHT_STRICT)
  add_compile_options(-Wall -Wextra -Wpedantic -Wconversion -Werror)
endif()

find_package(Threads REQUIRED)

# The templates, for composing operators.
add_library(tilewright_headers INTERFACE)
add_library(tilewright::headers ALIAS tilewright_headers)
target_include_directories(tilewright_headers INTERFACE "${PROJECT_SOURCE_DIR}/include")
target_compile_features(tilewright_headers INTERFACE cxx_std_20)
target_link_libraries(tilewright_headers INTERFACE Threads::Threads ${CMAKE_DL_LIBS})

# The ready operators.
add_library(tilewright_ops STATIC
  src/any_gemm.cpp src/attention.cpp src/block_allocator.cpp src/checkpoints.cpp src/csv.cpp
  src/dist.cpp src/explain.cpp src/feed_forward.cpp src/files.cpp src/gguf.cpp src/grouped_formats.cpp
  src/grouped_matmul.cpp src/kv_cache.cpp src/linear.cpp src/matmul.cpp src/merge_attention.cpp
  src/norm.cpp src/paged_kv_cache.cpp src/planning.cpp src/quantize.cpp
  src/quantize_activations.cpp src/quantized_gemm.cpp src/rope.cpp src/route.cpp src/shared_tiles.cpp
  src/sliced_gemm.cpp src/trial.cpp src/tune.cpp src/tuning_file.cpp src/weights.cpp)
add_library(tilewright::ops ALIAS tilewright_ops)
target_link_libraries(tilewright_ops PUBLIC tilewright::headers)
set_target_properties(tilewright_ops PROPERTIES POSITION_INDEPENDENT_CODE ON VISIBILITY_INLINES_HIDDEN ON)

# The ready operators on the model of the Ascend AI Core. It is built only for those who link it.
add_library(tilewright_aicore STATIC EXCLUDE_FROM_ALL
  src/aicore/matmul.cpp src/aicore/simulate.cpp src/aicore/tune.cpp)
add_library(tilewright::aicore ALIAS tilewright_aicore)
target_link_libraries(tilewright_aicore PUBLIC tilewright::ops)
set_target_properties(tilewright_aicore PROPERTIES POSITION_INDEPENDENT_CODE ON VISIBILITY_INLINES_HIDDEN ON)

if(TILEWRIGHT_PYTHON)
  add_subdirectory(python)
endif()
if(TILEWRIGHT_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(TILEWRIGHT_EXAMPLES)
  add_subdirectory(examples)
endif()
