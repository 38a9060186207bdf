"""Keeps pandas' copy-on-write working across processes.

pandas writes into a block's memory only if its ``refs`` know of no other user. Pickling forgets
them, while our arrays go on sharing memory: so ``refs`` must travel too, or a write to one frame
would show in another. This is the only file that uses pandas' internals.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from .sides import BasePacker, Reduced


class _Elsewhere:
    """Counts as a user of memory, on behalf of frames that stayed in the other process."""


_ELSEWHERE = _Elsewhere()


def reducer_for(cls: type) -> Callable[[BasePacker, Any], Reduced] | None:
    internals: Any = sys.modules.get("pandas._libs.internals")
    if not hasattr(getattr(internals, "BlockValuesRefs", None), "add_index_reference"):
        return None
    if cls is internals.BlockValuesRefs:
        return _reduce_refs
    if issubclass(cls, getattr(internals, "Block", ())):
        return _reduce_block
    if cls.__name__ == "SingleBlockManager":
        return _reduce_single_block
    if issubclass(cls, sys.modules["pandas"].Index):
        return _reduce_index
    return None


def _reduce_refs(packer: BasePacker, refs: Any) -> Reduced:
    return _refs, (packer.leaves_views_behind and refs.has_reference(),)


def _refs(is_used_elsewhere: bool) -> Any:
    from pandas._libs.internals import BlockValuesRefs

    refs = BlockValuesRefs()
    if is_used_elsewhere:
        refs.add_index_reference(_ELSEWHERE)
    return refs


def _reduce_block(packer: BasePacker, block: Any) -> Reduced:
    return _block, (type(block), block.values, block.mgr_locs.indexer, block.ndim, block.refs)


def _block(cls: Any, values: Any, indexer: Any, ndim: int, refs: Any) -> Any:
    from pandas._libs.internals import BlockPlacement

    return cls(values, placement=BlockPlacement(indexer), ndim=ndim, refs=refs)


def _reduce_single_block(packer: BasePacker, manager: Any) -> Reduced:
    """Its own pickling takes the block apart."""
    return type(manager), (manager.blocks[0], manager.axes[0])


def _reduce_index(packer: BasePacker, index: Any) -> Reduced:
    build, arguments = index.__reduce__()[:2]
    return _index, (build, arguments, vars(index).get("_references"))


def _index(build: Any, arguments: Any, refs: Any) -> Any:
    index = build(*arguments)
    if refs is not None:
        index._references = refs
        refs.add_index_reference(index)
    return index
