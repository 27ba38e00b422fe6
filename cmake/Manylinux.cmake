# Links for manylinux_2_28, whose libstdc++ is GCC 7's, as the manylinux images do: against that old
# library, with the few newer functions copied in. So a process has one C++ library, the system's,
# and exceptions pass between our libraries and PyTorch's as in any other build.
file(MD5 ${CMAKE_CURRENT_LIST_FILE} edition)  # So that a change here links everything again.
set(folder ${PROJECT_BINARY_DIR}/old-${edition})
file(MAKE_DIRECTORY ${folder})
set(here WORKING_DIRECTORY ${folder} COMMAND_ERROR_IS_FATAL ANY)

# Each of our libraries gets its own copy of these parts, so list only parts that keep no state:
# nothing of locales or the standard streams. One that is missing shows as an undefined symbol, when
# linking or in scripts/check-wheel, and `nm -A libstdc++.a` tells which part has that symbol.
set(parts cow-stdexcept.o eh_ptr.o floating_from_chars.o floating_to_chars.o fs_dir.o fs_ops.o
    fs_path.o functexcept.o lt5-sstream-inst.o shared_ptr.o snprintf_lite.o sstream-inst.o)
execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libstdc++.a
  OUTPUT_VARIABLE archive OUTPUT_STRIP_TRAILING_WHITESPACE)
file(REMOVE ${folder}/libnewer.a)
execute_process(COMMAND ${CMAKE_AR} x ${archive} ${parts} ${here})
# Two parts also hold what must stay the system's: rethrowing, and the locks of shared pointers.
execute_process(COMMAND ${CMAKE_OBJCOPY} --wildcard --localize-symbol=_ZSt17*_exception* eh_ptr.o ${here})
execute_process(COMMAND ${CMAKE_OBJCOPY} --wildcard --localize-symbol=*_Sp_locker* shared_ptr.o ${here})
execute_process(COMMAND ${CMAKE_AR} rcs libnewer.a ${parts} ${here})

# The linker takes these scripts for the compiler's libraries, since their folder is searched first.
file(WRITE ${folder}/libstdc++.so "INPUT(\"${FLAMBEAU_OLD_LIBRARIES}/libstdc++.so.6\" libnewer.a)\n")
file(WRITE ${folder}/libgcc_s.so "INPUT(\"${FLAMBEAU_OLD_LIBRARIES}/libgcc_s.so.1\" -lgcc)\n")
add_link_options(-L${folder} LINKER:--exclude-libs=libnewer.a LINKER:--gc-sections LINKER:--as-needed)
string(APPEND CMAKE_SHARED_LINKER_FLAGS " -Wl,--no-undefined")

# conda's GCC writes its own folder into each file's search path. With its original specs it does
# not, but it then forgets to tell the linker of the sysroot.
execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-sysroot
  OUTPUT_VARIABLE sysroot OUTPUT_STRIP_TRAILING_WHITESPACE)
add_link_options(-specs=builtin.specs LINKER:--sysroot=${sysroot})
