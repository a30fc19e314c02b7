"""Count what torch is asked to do. On the meta device nothing is computed, and a read by the host raises."""

import weakref

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

SCATTERED_ADDS = {"index_add", "scatter_add", "scatter_reduce", "index_put", "put"}


class Operations(TorchDispatchMode):
    """The operations of a block that are not views, with their traffic and their temporaries in bytes."""

    def __init__(self):
        super().__init__()
        self.count = self.traffic = self.scattered = self.peak = self._live = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.is_view or func.__name__.startswith("_unsafe_view"):
            return result
        given, made = ([t for t in tree_leaves(nest) if isinstance(t, Tensor)] for nest in ((args, kwargs), result))
        name = func.overloadpacket.__name__.rstrip("_")
        self.count += 1
        if name in SCATTERED_ADDS:  # these touch an address for each value, not the whole table
            self.scattered += given[-1].numel()
            self.traffic += sum(map(_bytes, given[1:])) + 2 * given[-1].numel() * given[0].itemsize
        else:
            self.traffic += sum(map(_bytes, given + made))
        for tensor in made:
            storage = tensor.untyped_storage()
            if not any(storage is t.untyped_storage() for t in given):
                self._live += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        # A sum into a wider type first makes a copy of that type, which the dispatcher does not show.
        copy = given[0].numel() * made[0].itemsize if name == "sum" and given[0].dtype != made[0].dtype else 0
        self.traffic += 2 * copy
        self.peak = max(self.peak, self._live + copy)
        return result

    def _free(self, size):
        self._live -= size


def _bytes(tensor):
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())
