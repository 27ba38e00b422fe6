/* Finds DLPack's header. All its versions have one include guard, so the first that is included
   hides the others. Ours may be older than yours, and is therefore the last choice. */
#pragma GCC system_header

#if __has_include(<ATen/dlpack.h>)
#include <ATen/dlpack.h>
#elif __has_include_next(<dlpack/dlpack.h>)
#include_next <dlpack/dlpack.h>
#else
#include <dlpack/bundled.h>
#endif
