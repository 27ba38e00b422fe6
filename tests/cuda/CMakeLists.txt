find_package(GTest REQUIRED)

# The mocks have the names of the real libraries, so the runtime finds them loaded already.
add_library(mock_driver SHARED driver.cc)
set_target_properties(mock_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
target_include_directories(mock_driver SYSTEM PUBLIC ${CUDA_HEADERS})

add_library(mock_cublas SHARED cublas.cc)
set_target_properties(mock_cublas PROPERTIES OUTPUT_NAME cublasLt SOVERSION 13)
target_link_libraries(mock_cublas PUBLIC mock_driver)

add_executable(flambeau_cuda_tests runtime_test.cc ../cpp/support.cc)
target_include_directories(flambeau_cuda_tests PRIVATE ../cpp)
target_link_libraries(flambeau_cuda_tests PRIVATE flambeau_compiler GTest::gmock_main mock_cublas)
target_link_options(flambeau_cuda_tests PRIVATE LINKER:--no-as-needed)
target_compile_options(flambeau_cuda_tests PRIVATE -O0)
add_test(NAME cuda COMMAND flambeau_cuda_tests)
