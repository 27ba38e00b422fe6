add_library(fuzz_targets OBJECT targets.cc)
target_link_libraries(fuzz_targets PUBLIC flambeau_compiler)
target_include_directories(fuzz_targets PUBLIC .)
target_compile_definitions(fuzz_targets PUBLIC FLAMBEAU_SEEDS="${CMAKE_CURRENT_SOURCE_DIR}/seeds")

# It finds little unless it is built by the preset `fuzz`.
add_executable(fuzzer EXCLUDE_FROM_ALL fuzzer.cc)
target_link_libraries(fuzzer PRIVATE fuzz_targets)
target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
