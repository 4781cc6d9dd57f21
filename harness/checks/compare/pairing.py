"""Finds which of a workload's tensors stand for which of its base's."""

from collections.abc import Mapping

Shapes = Mapping[str, list[int]]


def pair(own: Shapes, base: Shapes) -> dict[str, str]:
    """Returns the base's name for each tensor that has one. Both list them in the order of their modules.

    Equal names pair up if that leaves none of the workload's over. Otherwise the order decides, if all shapes agree in
    it: a layer without weights that is put into a Sequential turns 0, 1, 2 into 0, 2, 3. Failing that, equal names pair
    up, and the remaining tensors only if their shapes agree one by one. The base may list more at its end, of a model
    that the workload has yet to call.
    """
    by_name = {name: name for name, shape in own.items() if base.get(name) == shape}
    if len(by_name) == len(own):
        return by_name
    if list(own.values()) == list(base.values())[: len(own)]:
        return dict(zip(own, base, strict=False))
    ours, theirs = ({name: shape for name, shape in side.items() if name not in by_name} for side in (own, base))
    return by_name | (dict(zip(ours, theirs, strict=True)) if list(ours.values()) == list(theirs.values()) else {})
