include(CMakePackageConfigHelpers)

install(TARGETS flambeau_runtime flambeau_runtime_static EXPORT Flambeau
  LIBRARY DESTINATION lib ARCHIVE DESTINATION lib)
install(DIRECTORY include/ DESTINATION include)
install(FILES ${DLPACK_HEADERS}/dlpack/dlpack.h DESTINATION include/dlpack RENAME bundled.h)
install(EXPORT Flambeau NAMESPACE Flambeau:: FILE FlambeauConfig.cmake DESTINATION lib/cmake/Flambeau)
write_basic_package_version_file(FlambeauConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/FlambeauConfigVersion.cmake DESTINATION lib/cmake/Flambeau)
configure_file(cmake/flambeau.pc.in flambeau.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/flambeau.pc DESTINATION lib/pkgconfig)

# Our licence, and those of the libraries that are linked in or travel with a wheel.
install(FILES LICENSE DESTINATION share/licenses)
if(FLAMBEAU_CONDA_TOOLS)
  foreach(package dlpack flatbuffers xxhash opencl-headers llvmdev lld nlohmann_json cli11 libzip
          zstd bzip2 openssl)
    install(DIRECTORY ${FLAMBEAU_CONDA_TOOLS}/licenses/${package} DESTINATION share/licenses)
  endforeach()
  install(DIRECTORY ${FLAMBEAU_CONDA_TOOLS}/share/licenses/libstdc++ DESTINATION share/licenses)
else()
  foreach(package libdlpack-dev libflatbuffers-dev libxxhash-dev llvm-22-dev nlohmann-json3-dev
          libcli11-dev libzip-dev libzstd-dev libbz2-1.0 libssl3)
    file(REAL_PATH /usr/share/doc/${package}/copyright notice)
    install(FILES ${notice} DESTINATION share/licenses RENAME ${package} OPTIONAL)
  endforeach()
endif()
if(NOT FLAMBEAU_COMPILER)
  return()
endif()

install(TARGETS flambeau_compiler LIBRARY DESTINATION lib)
set_target_properties(flambeau_compiler PROPERTIES INSTALL_RPATH "$ORIGIN")

set_target_properties(flambeau PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")
install(TARGETS flambeau RUNTIME DESTINATION bin)

# In a wheel the prefix is the Python package. Only Python knows where that lies from the scripts.
if(SKBUILD)
  install(PROGRAMS python/launcher.py DESTINATION ${SKBUILD_SCRIPTS_DIR} RENAME flambeau)
endif()
