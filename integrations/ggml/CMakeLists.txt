# libggml-tilewright.so, for the llama.cpp whose source is in TILEWRIGHT_LLAMA_SOURCE.

set(ggml_source "${TILEWRIGHT_LLAMA_SOURCE}/ggml")
if(NOT EXISTS "${ggml_source}/src/ggml-backend-impl.h")
  message(FATAL_ERROR "TILEWRIGHT_LLAMA_SOURCE is ${TILEWRIGHT_LLAMA_SOURCE}; it must hold llama.cpp's source")
endif()
set(TILEWRIGHT_LLAMA_LIBRARIES "${TILEWRIGHT_LLAMA_SOURCE}/build/bin"
    CACHE PATH "The folder of that llama.cpp's shared libraries")

add_library(tilewright_ggml_base INTERFACE)
target_include_directories(tilewright_ggml_base SYSTEM INTERFACE "${ggml_source}/include" "${ggml_source}/src")
foreach(name ggml ggml-base)
  set(library "${TILEWRIGHT_LLAMA_LIBRARIES}/lib${name}.so")
  if(NOT EXISTS "${library}")
    message(FATAL_ERROR "${library} is missing. Build llama.cpp with BUILD_SHARED_LIBS=ON, and set "
                        "TILEWRIGHT_LLAMA_LIBRARIES to the folder of its libraries")
  endif()
  target_link_libraries(tilewright_ggml_base INTERFACE "${library}")
endforeach()

add_library(tilewright_ggml MODULE)
file(GLOB sources CONFIGURE_DEPENDS *.cpp steps/*.cpp)
tilewright_unit(tilewright_ggml plugin ${sources})
target_link_libraries(tilewright_ggml PRIVATE tilewright::ops tilewright_ggml_base)
target_link_options(tilewright_ggml PRIVATE "LINKER:--no-undefined")
tilewright_export_only(tilewright_ggml "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
# It has no run path, so that it can only bind to the ggml that has loaded it.
set_target_properties(tilewright_ggml PROPERTIES OUTPUT_NAME ggml-tilewright SKIP_BUILD_RPATH ON)

if(TILEWRIGHT_INSTALL)
  install(TARGETS tilewright_ggml LIBRARY DESTINATION "${CMAKE_INSTALL_LIBDIR}" COMPONENT ggml)
endif()
