# A toolchain file: as Conda.cmake, with the cross compiler for 64-bit ARM. It builds only the runtime.
include(${CMAKE_CURRENT_LIST_DIR}/Conda.cmake)
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER ${CONDA}/arm/bin/aarch64-conda-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER ${CONDA}/arm/bin/aarch64-conda-linux-gnu-g++)
