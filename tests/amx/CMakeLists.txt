add_library(amx_emulator SHARED emulator.cc)
target_compile_options(amx_emulator PRIVATE -O2 -mavx2 -mfma)
target_link_libraries(amx_emulator PRIVATE ${CMAKE_DL_LIBS})
