cmake_minimum_required(VERSION 3.21)
project(mish LANGUAGES CXX)

# scikit-build-core has CMake look among the Python packages. Without it, set tilewright_DIR to
# tilewright.get_cmake_dir().
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(tilewright 0.1 CONFIG REQUIRED)

# NOMINSIZE, or nanobind would compile the kernel with -Os.
nanobind_add_module(mish NOMINSIZE mish.cpp)
target_link_libraries(mish PRIVATE tilewright::headers)
target_compile_options(mish PRIVATE $<$<CONFIG:Release>:-O2>)
install(TARGETS mish LIBRARY DESTINATION .)
