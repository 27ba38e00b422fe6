find_package(GTest REQUIRED)

# One library has the names of all those that it stands in for. It claims to be of CUDA 12, so that
# it can share a process with PyTorch's libraries of 13.
file(GLOB sources CONFIGURE_DEPENDS emulator/*.cc)
set(folder ${CMAKE_CURRENT_BINARY_DIR}/emulator)
add_library(emulator SHARED ${sources})
set_target_properties(emulator PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${folder} UNITY_BUILD OFF)
target_include_directories(emulator SYSTEM PUBLIC ${CUDA_HEADERS})
target_compile_options(emulator PRIVATE -O2 -U_FORTIFY_SOURCE)  # Threads jump between stacks.
target_compile_definitions(emulator PRIVATE HOST_COMPILER="${CMAKE_CXX_COMPILER}"
  EMULATOR_SOURCE="${CMAKE_CURRENT_SOURCE_DIR}/emulator")
file(MAKE_DIRECTORY ${folder})
foreach(name libcublasLt.so.12 libnvrtc.so.12 libnvrtc-builtins.so.12.8)
  file(CREATE_LINK libcuda.so.1 ${folder}/${name} SYMBOLIC)
endforeach()

add_executable(flambeau_cuda_tests runtime_test.cc emulator_test.cc ../cpp/support.cc)
target_include_directories(flambeau_cuda_tests PRIVATE ../cpp)
target_link_libraries(flambeau_cuda_tests PRIVATE flambeau_compiler GTest::gmock_main emulator)
target_compile_options(flambeau_cuda_tests PRIVATE -O0)
add_test(NAME cuda COMMAND flambeau_cuda_tests)
set_tests_properties(cuda PROPERTIES ENVIRONMENT LD_LIBRARY_PATH=${folder})
