include(CMakeFindDependencyMacro)
find_dependency(Threads)
include("${CMAKE_CURRENT_LIST_DIR}/tilewright-targets.cmake")

# Each target is also a component.
foreach(_tilewright_component IN LISTS tilewright_FIND_COMPONENTS)
  if(TARGET tilewright::${_tilewright_component})
    set(tilewright_${_tilewright_component}_FOUND TRUE)
  elseif(tilewright_FIND_REQUIRED_${_tilewright_component})
    set(tilewright_FOUND FALSE)
    set(tilewright_NOT_FOUND_MESSAGE
        "The component is '${_tilewright_component}'; it must be headers, ops, aicore, c or blas.")
  endif()
endforeach()
unset(_tilewright_component)
