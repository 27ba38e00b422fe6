function(sources_in result)
  list(TRANSFORM ARGN APPEND "/*.cc")
  file(GLOB_RECURSE files CONFIGURE_DEPENDS ${ARGN})
  set(${result} ${files} PARENT_SCOPE)
  # With CMAKE_UNITY_BUILD, each folder is one unit.
  foreach(file ${files})
    file(RELATIVE_PATH name ${CMAKE_CURRENT_SOURCE_DIR} ${file})
    cmake_path(GET name PARENT_PATH folder)
    string(MAKE_C_IDENTIFIER ${folder} group)
    set_source_files_properties(${file} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
add_custom_command(
  OUTPUT ${generated}/artifact_generated.h
  COMMAND ${FLATC} --cpp --scoped-enums --gen-object-api -o ${generated}
          ${CMAKE_CURRENT_SOURCE_DIR}/abi/artifact.fbs
  DEPENDS abi/artifact.fbs)

# The runtime links nothing but the C and C++ libraries.
sources_in(runtime_sources base abi runtime generate)
add_library(runtime_objects OBJECT ${runtime_sources} ${generated}/artifact_generated.h)
set(runtime $<TARGET_OBJECTS:runtime_objects>)
if(FLAMBEAU_SEALED)
  include(${PROJECT_SOURCE_DIR}/cmake/Sealed.cmake)
  seal(runtime runtime_objects)
endif()
add_library(flambeau_runtime SHARED ${runtime})
add_library(flambeau_runtime_static STATIC ${runtime})
if(FLAMBEAU_SEALED)
  set_target_properties(flambeau_runtime flambeau_runtime_static PROPERTIES LINKER_LANGUAGE C)
  target_link_libraries(flambeau_runtime PRIVATE m -Wl,--gc-sections,--no-undefined)
endif()
target_compile_definitions(runtime_objects PRIVATE FLAMBEAU_VERSION="${PROJECT_VERSION}")
# So that a static program keeps only what it uses.
target_compile_options(runtime_objects PRIVATE -ffunction-sections -fdata-sections)
# The number changes only if a program that was linked to an earlier release would break.
set_target_properties(flambeau_runtime PROPERTIES EXPORT_NAME runtime SOVERSION 0)
set_target_properties(flambeau_runtime_static PROPERTIES
  EXPORT_NAME runtime_static OUTPUT_NAME flambeau_runtime)
set_target_properties(runtime_objects PROPERTIES UNITY_BUILD_MODE GROUP)
foreach(target runtime_objects flambeau_runtime flambeau_runtime_static)
  target_include_directories(${target} PUBLIC
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
    $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>
    $<INSTALL_INTERFACE:include>)
  target_include_directories(${target} SYSTEM PUBLIC $<BUILD_INTERFACE:${generated}>)
  target_link_libraries(${target} PRIVATE pthread ${CMAKE_DL_LIBS})
endforeach()
# A project in C alone links with the C compiler, which does not add these.
target_link_libraries(flambeau_runtime_static INTERFACE stdc++ m)
if(NOT FLAMBEAU_COMPILER)
  return()
endif()

# GPU code holds the text of these functions.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS abi/special_functions.inc)
file(READ abi/special_functions.inc special_functions)
configure_file(codegen/gpu/special_functions_text.h.in ${generated}/special_functions_text.h @ONLY)

sources_in(compiler_sources io expr loops graph frontend passes schedule codegen driver tools)
add_library(flambeau_compiler SHARED ${compiler_sources})
target_include_directories(flambeau_compiler SYSTEM PRIVATE ${LLVM_INCLUDE_DIRS})
target_link_libraries(flambeau_compiler
  PUBLIC flambeau_runtime
  PRIVATE ${LLD_ELF} ${LLD_COMMON} ${LLVM_STATIC_LIBRARIES} PkgConfig::libzip
          nlohmann_json::nlohmann_json)
set_target_properties(flambeau_compiler PROPERTIES UNITY_BUILD_MODE GROUP)
target_precompile_headers(flambeau_compiler PRIVATE ${STANDARD_HEADERS})
# A user's process may hold another LLVM, so none of ours is exported.
target_link_options(flambeau_compiler PRIVATE
  LINKER:--as-needed LINKER:--gc-sections LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/compiler.map)

sources_in(cli_sources cli)
add_executable(flambeau ${cli_sources})
target_link_libraries(flambeau PRIVATE flambeau_compiler CLI11::CLI11 nlohmann_json::nlohmann_json)
# A wheel's launcher names its own Python, and a build for development knows the one that it is for.
if(Python_EXECUTABLE AND NOT SKBUILD)
  set(default_python ${Python_EXECUTABLE})
else()
  set(default_python python3)
endif()
target_compile_definitions(flambeau PRIVATE FLAMBEAU_DEFAULT_PYTHON="${default_python}")
