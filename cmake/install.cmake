# The installed package. Every path in it is relative to the file that holds it, so it can be moved.

include(CMakePackageConfigHelpers)

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/tilewright")
if(SKBUILD)
  set(package_folder tilewright/cmake)
endif()

install(DIRECTORY include/tilewright DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(TARGETS tilewright_headers tilewright_ops tilewright_aicore tilewright_c tilewright_blas
        EXPORT tilewright)
install(EXPORT tilewright NAMESPACE tilewright:: FILE tilewright-targets.cmake
        DESTINATION "${package_folder}")
write_basic_package_version_file(tilewright-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/tilewright-config.cmake "${PROJECT_BINARY_DIR}/tilewright-config-version.cmake"
        DESTINATION "${package_folder}")

function(tilewright_pkg_config name description requires cflags libs)
  set(folder "${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig")
  file(RELATIVE_PATH to_headers "${folder}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
  configure_file(cmake/tilewright.pc.in pkgconfig/${name}.pc @ONLY)
  install(FILES "${PROJECT_BINARY_DIR}/pkgconfig/${name}.pc"
          DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
endfunction()

set(same "= ${PROJECT_VERSION}")
set(cflags "-I\${includedir}")
set(link "-L\${libdir} -ltilewright")
tilewright_pkg_config(tilewright-headers "Templates for composing fused operators; needs C++20"
                      "" "${cflags} -pthread" "-pthread -ldl")
tilewright_pkg_config(tilewright "Ready operators for large language models; needs C++20"
                      "tilewright-headers ${same}" "" "${link}_ops")
tilewright_pkg_config(tilewright-aicore "Ready operators on a model of the Ascend AI Core"
                      "tilewright ${same}" "" "${link}_aicore")
tilewright_pkg_config(tilewright-c "The ready operators' C interface" "" "${cflags}" "${link}_c")
tilewright_pkg_config(tilewright-blas "sgemm_ and cblas_sgemm" "" "${cflags}" "${link}_blas")
