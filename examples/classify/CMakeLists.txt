# One static program, with ResNet-18 inside it. Run export.py in this folder first.
cmake_minimum_required(VERSION 3.25)
project(Classify LANGUAGES CXX)

find_package(Flambeau REQUIRED)

add_executable(classify classify.cc)
flambeau_add_model(classify resnet.pt2 OPTIONS --prefer size --asset labels.txt DEPENDS labels.txt)
target_link_options(classify PRIVATE -static -s LINKER:--gc-sections)
