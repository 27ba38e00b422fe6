/* Finds DLPack's header. All its versions share one include guard, so the first to be included
   hides the others. The bundled copy may be older than yours, so it is the last choice. */
#pragma GCC system_header

#if __has_include(<ATen/dlpack.h>)
#include <ATen/dlpack.h>
#elif __has_include_next(<dlpack/dlpack.h>)
#include_next <dlpack/dlpack.h>
#else
#include <dlpack/bundled.h>
#endif
