// Sorting and selection on the CPU.
#pragma once

#include "runtime/vm/callees.h"

namespace flambeau {

void sort_rows(const builtin::Sort<InCall>& call, CallFrame& frame);
void top_k_of_rows(const builtin::TopK<InCall>& call, CallFrame& frame);

}  // namespace flambeau
