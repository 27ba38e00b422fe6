function(sources_in result)
  list(TRANSFORM ARGN APPEND "/*.cc")
  file(GLOB_RECURSE files CONFIGURE_DEPENDS ${ARGN})
  set(${result} ${files} PARENT_SCOPE)
endfunction()

set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
add_custom_command(
  OUTPUT ${generated}/artifact_generated.h
  COMMAND ${FLATC} --cpp --scoped-enums --gen-object-api -o ${generated}
          ${CMAKE_CURRENT_SOURCE_DIR}/format/artifact.fbs
  DEPENDS format/artifact.fbs)

# GPU code holds the text of these functions.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS base/special_functions.inc)
file(READ base/special_functions.inc special_functions)
configure_file(codegen/gpu/special_functions_text.h.in ${generated}/special_functions_text.h @ONLY)

# The runtime links nothing but the C and C++ libraries.
sources_in(runtime_sources base format runtime)
add_library(flambeau_runtime SHARED ${runtime_sources} ${generated}/artifact_generated.h)
set_target_properties(flambeau_runtime PROPERTIES EXPORT_NAME runtime)
target_include_directories(flambeau_runtime PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>
  $<INSTALL_INTERFACE:include>)
target_include_directories(flambeau_runtime SYSTEM PUBLIC $<BUILD_INTERFACE:${generated}>)
target_link_libraries(flambeau_runtime PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

sources_in(compiler_sources expr loops graph importer passes schedule codegen driver)
add_library(flambeau_compiler SHARED ${compiler_sources})
target_include_directories(flambeau_compiler SYSTEM PRIVATE ${LLVM_INCLUDE_DIRS})
target_link_libraries(flambeau_compiler
  PUBLIC flambeau_runtime
  PRIVATE ${LLD_ELF} ${LLD_COMMON} ${LLVM_STATIC_LIBRARIES} PkgConfig::libzip
          nlohmann_json::nlohmann_json Threads::Threads)
target_precompile_headers(flambeau_compiler PRIVATE ${STANDARD_HEADERS})
# A user's process may hold another LLVM, so none of ours is exported.
target_link_options(flambeau_compiler PRIVATE
  LINKER:--gc-sections LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/compiler.map)

sources_in(cli_sources cli)
add_executable(flambeau ${cli_sources})
target_link_libraries(flambeau PRIVATE flambeau_compiler CLI11::CLI11 nlohmann_json::nlohmann_json)
target_compile_definitions(flambeau PRIVATE FLAMBEAU_VERSION="${PROJECT_VERSION}")
