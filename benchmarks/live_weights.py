"""Measures what torch.compile's live weights cost, against frozen ones and eager PyTorch."""

from functools import partial

import torch
from figures import THREADS, time_ratio
from models import MODELS
from tables import parser_for, quieten, table, write_page


@torch.no_grad()
def main() -> None:
    parser = parser_for(__doc__, "torch-compile")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    options = parser.parse_args()
    quieten()
    torch.set_num_threads(THREADS)
    rows = [["Model", "Time with live weights, over frozen ones'", "Over eager PyTorch's"]]
    for name in options.models:
        module, inputs = MODELS[name]()
        torch.compiler.reset()
        compile_with = partial(torch.compile, module.eval(), backend="flambeau")
        live, frozen = (
            partial(compile_with(options={"freeze": freeze, "threads": THREADS}), *inputs)
            for freeze in (False, True)
        )
        ratios = time_ratio(live, frozen), time_ratio(live, partial(module, *inputs))
        rows.append([name, *(f"{ratio:.2f}" for ratio in ratios)])
        print(*rows[-1], flush=True)
    write_page(options.output, THREADS, [table(rows)])


if __name__ == "__main__":
    main()
