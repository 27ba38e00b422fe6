cmake_minimum_required(VERSION 3.25)
project(Flambeau VERSION 0.2.0 LANGUAGES C CXX)

option(FLAMBEAU_COMPILER "Build the compiler and the command, which need LLVM, as well as the runtime" ON)
option(FLAMBEAU_TESTS "Build the C++ tests" OFF)
option(FLAMBEAU_PYTHON "Build the Python modules" OFF)
option(CMAKE_UNITY_BUILD "Compile each folder as one unit, which is much faster" ${PROJECT_IS_TOP_LEVEL})
include(CMakeDependentOption)
cmake_dependent_option(FLAMBEAU_SEALED "Give the runtime a private copy of the C++ library" OFF "NOT FLAMBEAU_COMPILER" OFF)
set(FLAMBEAU_OLD_LIBRARIES "" CACHE PATH "For the wheels: a folder with an old libstdc++ and libgcc_s to link")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_LINK_DEPENDS_NO_SHARED ON)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -fno-semantic-interposition)
add_link_options(-pthread)  # Before glibc 2.34, threads are in a library of their own.

set(CMAKE_CXX_FLAGS_RELEASE "-O2")
if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "None leaves the choice to CMAKE_CXX_FLAGS" FORCE)
endif()

# Parsing these is a third of the build, so they are precompiled.
set(STANDARD_HEADERS <algorithm> <array> <cmath> <deque> <filesystem> <functional> <map> <memory>
    <numeric> <optional> <ranges> <sstream> <unordered_map> <unordered_set> <variant> <vector>)

include(cmake/Dependencies.cmake)
if(FLAMBEAU_OLD_LIBRARIES)
  include(cmake/Manylinux.cmake)
endif()

add_subdirectory(src)
if(FLAMBEAU_PYTHON)
  add_subdirectory(python/native)
endif()
if(FLAMBEAU_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
include(cmake/Install.cmake)
