cmake_minimum_required(VERSION 3.25)
project(Embed LANGUAGES C CXX)

find_package(Flambeau REQUIRED)

add_executable(embed_c embed.c)
target_link_libraries(embed_c PRIVATE Flambeau::runtime)

add_executable(embed_cpp embed.cc)
target_link_libraries(embed_cpp PRIVATE Flambeau::runtime_static)

add_executable(generate generate.c)
target_link_libraries(generate PRIVATE Flambeau::runtime)
