find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(flambeau_tests ${sources})
target_link_libraries(flambeau_tests PRIVATE fuzz_targets GTest::gmock_main rapidcheck)
target_compile_options(flambeau_tests PRIVATE -O0)  # They take longer to optimise than to run.
target_precompile_headers(flambeau_tests PRIVATE ${STANDARD_HEADERS} <gmock/gmock.h>)
# The public headers reuse the names of the library's own classes.
set_source_files_properties(public_api_test.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
add_test(NAME cpp COMMAND flambeau_tests)

# Built here so that they are checked with the rest.
add_library(users_code OBJECT ../../examples/embed/embed.c ../../examples/embed/embed.cc
            ../../examples/embed/generate.c ../../examples/classify/classify.cc
            ../python/embedding/two_models/both.c
            ../python/nn/without_torch/run.c ../python/nn/without_torch/tally.c)
target_link_libraries(users_code PRIVATE flambeau_runtime)
set_target_properties(users_code PROPERTIES UNITY_BUILD OFF)
foreach(model resnet first features)  # In place of the headers that `--emit object` writes.
  file(CONFIGURE OUTPUT models/${model}.h
       CONTENT "#include <flambeau/flambeau.h>\nextern const FlambeauEmbeddedModel ${model}_flam;\n")
endforeach()
target_compile_options(users_code PRIVATE -iquote${CMAKE_CURRENT_BINARY_DIR}/models)
