find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS ../bench/lambda_gemm.cpp)
file(GLOB bindings CONFIGURE_DEPENDS native/*.cpp)
tilewright_unit(_native bindings ${bindings} ../bench/bindings.cpp ../bench/probes.cpp)
target_include_directories(_native PRIVATE native)
target_link_libraries(_native PRIVATE tilewright::aicore Python::NumPy)
target_compile_definitions(_native PRIVATE TILEWRIGHT_VERSION="${PROJECT_VERSION}")
target_compile_options(nanobind-static PRIVATE -w)

# A second copy of the library in the process, of another version, must not be bound to this one.
target_link_options(_native PRIVATE "LINKER:--exclude-libs,ALL")

install(TARGETS _native LIBRARY DESTINATION tilewright)
