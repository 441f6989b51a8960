# A project of your own, with a program for each of the library's targets. It uses the installed
# package, unless it is told where the source is.
cmake_minimum_required(VERSION 3.21)
project(consumer LANGUAGES C CXX)

if(SOURCE_FOLDER)
  add_subdirectory(${SOURCE_FOLDER} tilewright)
elseif(SOURCE_REPOSITORY)
  include(FetchContent)
  FetchContent_Declare(tilewright GIT_REPOSITORY ${SOURCE_REPOSITORY} GIT_TAG main)
  FetchContent_MakeAvailable(tilewright)
else()
  find_package(tilewright 0.1 REQUIRED)
endif()

enable_testing()
function(add_program name source target)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE ${target})
  add_test(NAME ${name} COMMAND ${name})
endfunction()

add_program(composed composed.cpp tilewright::headers)
add_program(ready ready.cpp tilewright::ops)
add_program(from_c from_c.c tilewright::c)
add_program(sgemm sgemm.c tilewright::blas)
if(WITH_AICORE)
  add_program(simulated simulated.cpp tilewright::aicore)
endif()
