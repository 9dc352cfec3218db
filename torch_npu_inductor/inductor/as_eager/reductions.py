"""Finds the reductions that torch_npu's tiled code computes wrongly."""

from typing import Any


def reduces_a_kept_axis(kernel: Any) -> bool:
    """Where the reduced axes are not neighbours in memory, it flattens a tile and reduces it all.

    That is wrong if the tile also spans an axis of the result, as for the bias of attention's
    values, whose gradient is summed over sequences and tokens with the heads between them.
    """
    if kernel.numof_reduction_axis() < 2 or kernel.is_contiguous_reduction():
        return False
    return any(not axis.name.startswith("r") for axis in kernel.golden_var_list)
