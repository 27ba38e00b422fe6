# What find_package(Flambeau) gives: Flambeau::runtime, Flambeau::runtime_static and this function.
include(${CMAKE_CURRENT_LIST_DIR}/FlambeauTargets.cmake)

# flambeau_add_model(<target> <file> [NAME <name>] [TARGETS <processor>...] [OPTIONS <option>...] [DEPENDS <file>...])
#
# Compiles a .pt2 archive or an ONNX model as part of the build, and links it into <target> with the
# static runtime. A .flam file is linked as it is.
# The header "<name>.h" declares it as <name>_flam, with an underscore for each character that C does not allow.
# The name is by default the file's.
# OPTIONS go to `flambeau compile`, which runs in the current source folder. DEPENDS lists further files
# that it reads. The variable FLAMBEAU_EXECUTABLE names the command, if that is not on the path.
function(flambeau_add_model target file)
  cmake_parse_arguments(PARSE_ARGV 2 model "" NAME "TARGETS;OPTIONS;DEPENDS")
  if(DEFINED model_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "flambeau_add_model does not take: ${model_UNPARSED_ARGUMENTS}")
  endif()
  find_program(FLAMBEAU_EXECUTABLE flambeau HINTS ${Flambeau_DIR}/../../../bin NO_CMAKE_FIND_ROOT_PATH)
  if(NOT FLAMBEAU_EXECUTABLE)
    message(FATAL_ERROR "flambeau_add_model needs the command `flambeau`. Install the Python package, or set FLAMBEAU_EXECUTABLE.")
  endif()
  get_filename_component(file ${file} ABSOLUTE)
  if(NOT DEFINED model_NAME)
    get_filename_component(model_NAME ${file} NAME_WLE)
  endif()

  if(model_OPTIONS MATCHES "(^|;)--target")
    message(FATAL_ERROR "Give flambeau_add_model its processors after TARGETS, and not in OPTIONS.")
  endif()
  # A program is seldom run where it is built, so the default is not this machine's processor.
  set(processors ${model_TARGETS})
  if(NOT processors AND CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    set(processors aarch64)
  elseif(NOT processors)
    set(processors x86-64-v3 x86-64-v4)
  endif()
  list(JOIN processors , processors)
  if(model_TARGETS OR NOT file MATCHES "\\.flam$")
    list(APPEND model_OPTIONS --target ${processors})
  endif()

  set(folder ${CMAKE_CURRENT_BINARY_DIR}/${target}.models)
  set(made ${folder}/${model_NAME}.o ${folder}/${model_NAME}.h)
  file(MAKE_DIRECTORY ${folder})
  add_custom_command(OUTPUT ${made}
    COMMAND ${FLAMBEAU_EXECUTABLE} compile ${file} --emit object -o ${folder}/${model_NAME}.o ${model_OPTIONS}
    DEPENDS ${file} ${model_DEPENDS} ${FLAMBEAU_EXECUTABLE}
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
    COMMENT "Compiling the model ${model_NAME}"
    VERBATIM)
  target_sources(${target} PRIVATE ${made})
  # With -I, a model named "time" or "features" would hide the system's header of that name.
  target_compile_options(${target} PRIVATE -iquote${folder})
  # Unlike target_link_libraries, this suits a target that uses either of that command's signatures.
  set_property(TARGET ${target} APPEND PROPERTY LINK_LIBRARIES Flambeau::runtime_static)
  set_property(TARGET ${target} APPEND PROPERTY INTERFACE_LINK_LIBRARIES $<LINK_ONLY:Flambeau::runtime_static>)
endfunction()
