"""Runs compiled code eagerly while the CPU stands in.

The compiler cannot trace the stand-ins, and the kernels that it builds for a CPU would say nothing about a GPU's.
"""

from collections.abc import Callable
from typing import Any

import torch

from harness.rank.patching import Function, Patch

_WHY = "Nothing is compiled, but a compiled module keeps its wrapper and the `_orig_mod` in its names."
_COMPILE = Patch(_WHY, "torch:compile", changes=True)
_STANCE = Patch(_WHY, "torch.compiler:set_stance", changes=True)
_CONDITION = Patch("It becomes an `if`, since its backward pass needs the compiler.", "torch:cond", changes=True)


def install(on_use: Callable[[], None]) -> None:
    def compile_nothing(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        on_use()
        return original(*args, **kwargs)

    def choose(_: Function, /, pred: Any, true_fn: Function, false_fn: Function, operands: Any = ()) -> Any:
        return (true_fn if pred else false_fn)(*operands)

    _COMPILE.wrap(compile_nothing)
    _STANCE.wrap(lambda set_stance, *args, **kwargs: set_stance("force_eager"))
    _CONDITION.wrap(choose)
    torch.compiler.set_stance("force_eager")
