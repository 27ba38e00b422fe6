# Joins the runtime's objects and a private copy of the C++ library into one object, whose only
# global symbols are the C API's. The libraries that are made from it then suit any compiler and any
# libstdc++. That is safe because no exception or C++ type passes through the C API.
function(seal result objects)
  set(sealed ${CMAKE_CURRENT_BINARY_DIR}/flambeau_runtime.o)
  set(joined ${sealed}.joined)
  add_custom_command(OUTPUT ${sealed}
    # Without its groups, the linker cannot replace our copy of an inline function with the user's.
    COMMAND ${CMAKE_CXX_COMPILER} -r -nostdlib -Wl,--force-group-allocation -o ${joined}
            $<TARGET_OBJECTS:${objects}> -l:libstdc++.a -lgcc
    # A C++ library for an old glibc refers to the functions for threads weakly, and a static link would
    # leave those null. So a second link adds a strong reference to each.
    COMMAND ${CMAKE_NM} --undefined-only ${joined} |
            sed -nE "s/^ *w (.*pthread.*|sched_yield)/.globl \\1/p" > ${sealed}.s
    COMMAND ${CMAKE_CXX_COMPILER} -r -nostdlib -Wa,--noexecstack -o ${sealed} ${joined} ${sealed}.s
    COMMAND ${CMAKE_OBJCOPY} --strip-debug --wildcard --weaken-symbol=_Z* ${sealed}  # A "unique" symbol cannot become local.
    COMMAND ${CMAKE_OBJCOPY} --wildcard --keep-global-symbol=flambeau_* ${sealed}
    DEPENDS ${objects} $<TARGET_OBJECTS:${objects}>
    COMMAND_EXPAND_LISTS VERBATIM)
  set(${result} ${sealed} PARENT_SCOPE)
endfunction()
