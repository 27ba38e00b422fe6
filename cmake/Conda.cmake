# A toolchain file: the compiler and the libraries of conda-packages.txt, and none of the system's.
cmake_path(SET CONDA NORMALIZE ${CMAKE_CURRENT_LIST_DIR}/../build/conda)
set(FLAMBEAU_CONDA_TOOLS ${CONDA}/tools)
set(CMAKE_C_COMPILER ${FLAMBEAU_CONDA_TOOLS}/bin/x86_64-conda-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER ${FLAMBEAU_CONDA_TOOLS}/bin/x86_64-conda-linux-gnu-g++)
set(CMAKE_C_STANDARD_INCLUDE_DIRECTORIES ${FLAMBEAU_CONDA_TOOLS}/include)
set(CMAKE_CXX_STANDARD_INCLUDE_DIRECTORIES ${FLAMBEAU_CONDA_TOOLS}/include)
set(CMAKE_PREFIX_PATH ${FLAMBEAU_CONDA_TOOLS} ${CMAKE_PREFIX_PATH})
set(CMAKE_IGNORE_PREFIX_PATH /usr /usr/local)
