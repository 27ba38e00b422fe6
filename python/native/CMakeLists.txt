find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# The build tree holds an importable package: the modules, beside links to the Python source.
set(package ${PROJECT_BINARY_DIR}/python/flambeau)
file(MAKE_DIRECTORY ${package})
set(source ${PROJECT_SOURCE_DIR}/python/flambeau)
file(GLOB modules CONFIGURE_DEPENDS RELATIVE ${source} ${source}/*.py)
foreach(name ${modules} nn llm _dynamo)
  file(CREATE_LINK ${source}/${name} ${package}/${name} SYMBOLIC)
endforeach()
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/include ${package}/include SYMBOLIC)

# The entry point that an installed package gets from pyproject.toml.
set(record ${package}-${PROJECT_VERSION}.dist-info)
file(WRITE ${record}/METADATA "Metadata-Version: 2.1\nName: flambeau\nVersion: ${PROJECT_VERSION}\n")
file(WRITE ${record}/entry_points.txt "[torch_dynamo_backends]\nflambeau = flambeau._dynamo:backend\n")

# A wheel for Python 3.12 or later uses the stable ABI, as pyproject.toml asks.
if(SKBUILD_SABI_COMPONENT)
  set(abi STABLE_ABI)
endif()

# Two modules, so that a program that only runs models never loads LLVM.
foreach(part runtime compiler)
  nanobind_add_module(_${part} ${abi} NB_SUPPRESS_WARNINGS ${part}.cc)
  target_link_libraries(_${part} PRIVATE flambeau_${part})
  set_target_properties(_${part} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${package} INSTALL_RPATH "$ORIGIN/lib")
  install(TARGETS _${part} LIBRARY DESTINATION .)
endforeach()
target_sources(_runtime PRIVATE generate.cc)
target_link_libraries(_runtime PRIVATE ${CMAKE_DL_LIBS})
target_sources(_compiler PRIVATE onnx.cc tracer.cc)
install(FILES ${nanobind_ROOT}/../../nanobind-${nanobind_VERSION}.dist-info/licenses/LICENSE
  DESTINATION share/licenses RENAME nanobind OPTIONAL)

# nanobind brings a hash map, whose licence is only the first comment of its header.
if(EXISTS ${nanobind_ROOT}/../ext/robin_map)
  file(READ ${nanobind_ROOT}/../ext/robin_map/include/tsl/robin_map.h header)
  string(REGEX REPLACE "\\*/.*" "*/\n" notice "${header}")
  file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/robin-map "${notice}")
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/robin-map DESTINATION share/licenses)
endif()
