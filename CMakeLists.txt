cmake_minimum_required(VERSION 3.21)
project(tilewright VERSION 0.1.0 LANGUAGES CXX)

option(TILEWRIGHT_TESTS "Build the tests" OFF)
option(TILEWRIGHT_VARIANT_TESTS "With the tests, build the operators again for sanitizers and the stand-in" OFF)
option(TILEWRIGHT_EXAMPLES "Build the examples" OFF)
option(TILEWRIGHT_PYTHON "Build the Python extension" OFF)
option(TILEWRIGHT_STRICT "Treat warnings in our own code as errors" OFF)
option(TILEWRIGHT_INSTALL "Build every library, and install the package" ${PROJECT_IS_TOP_LEVEL})
set(TILEWRIGHT_LLAMA_SOURCE "" CACHE PATH "The source of a llama.cpp to build the ggml plug-in for")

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
include(cmake/units.cmake)

# In a wheel, everything lies in the Python package's folder.
if(SKBUILD)
  set(CMAKE_INSTALL_INCLUDEDIR tilewright/include)
  set(CMAKE_INSTALL_LIBDIR tilewright)
endif()
if(TILEWRIGHT_INSTALL)
  include(GNUInstallDirs)
endif()

set(include_folder
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")

# The templates, for composing operators.
add_library(tilewright_headers INTERFACE)
add_library(tilewright::headers ALIAS tilewright_headers)
target_include_directories(tilewright_headers INTERFACE ${include_folder})
target_compile_features(tilewright_headers INTERFACE cxx_std_20)
target_link_libraries(tilewright_headers INTERFACE Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(tilewright_headers PROPERTIES EXPORT_NAME headers)

# Adds tilewright::`name`. Unless it is to be installed, it is built only for those who link it.
function(tilewright_library name kind)
  add_library(tilewright_${name} ${kind} EXCLUDE_FROM_ALL)
  add_library(tilewright::${name} ALIAS tilewright_${name})
  set_target_properties(tilewright_${name} PROPERTIES
    EXPORT_NAME ${name} POSITION_INDEPENDENT_CODE ON VISIBILITY_INLINES_HIDDEN ON)
  if(TILEWRIGHT_INSTALL)
    set_target_properties(tilewright_${name} PROPERTIES EXCLUDE_FROM_ALL OFF)
  endif()
endfunction()

# Has a shared library export only what the file `exports` lists. It is never unloaded, as its
# threads outlive any call.
function(tilewright_export_only target exports)
  target_link_options(${target} PRIVATE
    "LINKER:--version-script=${exports}" "LINKER:--gc-sections" "LINKER:-z,nodelete")
  set_target_properties(${target} PROPERTIES LINK_DEPENDS "${exports}")
endfunction()

# Makes a folder of src/ a library of the C functions in its exports.map, which needs no C++ to use.
function(tilewright_c_library name)
  tilewright_library(${name} SHARED)
  tilewright_source_unit(tilewright_${name} ${name} ${name})
  target_include_directories(tilewright_${name} INTERFACE ${include_folder})
  target_link_libraries(tilewright_${name} PRIVATE tilewright::ops)
  tilewright_export_only(tilewright_${name} "${PROJECT_SOURCE_DIR}/src/${name}/exports.map")
endfunction()

# The ready operators.
tilewright_library(ops STATIC)
tilewright_add_operators(tilewright_ops)
target_compile_options(tilewright_ops PRIVATE -ffunction-sections) # For --gc-sections.
target_link_libraries(tilewright_ops PUBLIC tilewright::headers)

# The ready operators on the model of the Ascend AI Core, and the emitter of PTO.
tilewright_library(aicore STATIC)
tilewright_source_unit(tilewright_aicore aicore aicore)
tilewright_source_unit(tilewright_aicore pto pto)
target_link_libraries(tilewright_aicore PUBLIC tilewright::ops)

# The ready operators for C. Its structs may grow with each minor version. A wheel cannot hold the
# links that a versioned name needs.
tilewright_c_library(c)
target_compile_definitions(tilewright_c PRIVATE TILEWRIGHT_VERSION="${PROJECT_VERSION}")
if(NOT SKBUILD)
  set_target_properties(tilewright_c PROPERTIES
    SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
endif()

# BLAS's sgemm, whose interface never changes.
tilewright_c_library(blas)

if(TILEWRIGHT_INSTALL)
  include(cmake/install.cmake)
endif()
if(TILEWRIGHT_LLAMA_SOURCE)
  add_subdirectory(integrations/ggml)
endif()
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
