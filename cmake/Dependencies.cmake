# Everything here comes from the packages that scripts/setup installs.
find_path(DLPACK_HEADERS dlpack/dlpack.h REQUIRED)
find_path(OPENCL_HEADERS CL/cl.h REQUIRED)  # The library itself is opened at run time.
find_program(FLATC flatc REQUIRED)

if(FLAMBEAU_COMPILER)
  find_package(PkgConfig REQUIRED)
  pkg_check_modules(libzip REQUIRED IMPORTED_TARGET libzip)
  find_package(nlohmann_json 3.11 REQUIRED)
  find_package(CLI11 REQUIRED)
  find_package(LLVM 22.1 REQUIRED CONFIG HINTS /usr/lib/llvm-22)
  find_library(LLD_ELF lldELF REQUIRED HINTS ${LLVM_LIBRARY_DIR})
  find_library(LLD_COMMON lldCommon REQUIRED HINTS ${LLVM_LIBRARY_DIR})
  # lld sets up every back end, so all of them must be linked.
  llvm_map_components_to_libnames(LLVM_STATIC_LIBRARIES
    ${LLVM_TARGETS_TO_BUILD} passes lto dtlto option objcarcopts)
endif()

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_SLOPPINESS=pch_defines,time_macros ${CCACHE})
  add_compile_options("$<$<CXX_COMPILER_ID:Clang>:SHELL:-Xclang -fno-pch-timestamp>")
endif()

# GNU ld takes a minute over LLVM's archives, and lld a few seconds.
find_program(LLD_LINKER ld.lld HINTS ${LLVM_TOOLS_BINARY_DIR} NO_DEFAULT_PATH)
if(FLAMBEAU_COMPILER AND LLD_LINKER)
  add_link_options(-B${LLVM_TOOLS_BINARY_DIR} -fuse-ld=lld)
endif()
