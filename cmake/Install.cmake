include(CMakePackageConfigHelpers)

install(TARGETS flambeau_runtime EXPORT Flambeau LIBRARY DESTINATION lib)
install(TARGETS flambeau_compiler LIBRARY DESTINATION lib)
install(DIRECTORY include/ DESTINATION include)
install(EXPORT Flambeau NAMESPACE Flambeau:: FILE FlambeauConfig.cmake DESTINATION lib/cmake/Flambeau)
write_basic_package_version_file(FlambeauConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/FlambeauConfigVersion.cmake DESTINATION lib/cmake/Flambeau)
set_target_properties(flambeau_compiler PROPERTIES INSTALL_RPATH "$ORIGIN")

if(SKBUILD)
  # In a wheel the prefix is the Python package, and the command goes among the scripts.
  string(REGEX MATCH "^[0-9]+\\.[0-9]+" release ${FLAMBEAU_PYTHON_VERSION})
  set(homes lib/python${release}/site-packages lib64/python${release}/site-packages
            lib/python${release}/dist-packages .)
  list(TRANSFORM homes REPLACE "(.+)" "$ORIGIN/../\\1/flambeau/lib")
  set_target_properties(flambeau PROPERTIES INSTALL_RPATH "${homes}")
  install(TARGETS flambeau RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR})
else()
  set_target_properties(flambeau PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")
  install(TARGETS flambeau RUNTIME DESTINATION bin)
endif()
