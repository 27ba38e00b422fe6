# Programs that need only the runtime, and so are also built for ARM and with ThreadSanitizer.
foreach(name callers serve stress)
  add_executable(${name} ${name}.cc)
  target_link_libraries(${name} PRIVATE flambeau_runtime_static)
endforeach()
