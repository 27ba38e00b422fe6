cmake_minimum_required(VERSION 3.25)
project(TwoModels LANGUAGES C)

find_package(Flambeau REQUIRED)

add_executable(both both.c)
flambeau_add_model(both first.pt2 OPTIONS --asset note=CMakeLists.txt)
flambeau_add_model(both 2nd-model.onnx NAME features)  # glibc has a features.h too.
target_link_options(both PRIVATE -static)
