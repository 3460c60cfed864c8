"""Stand-ins for what PoCL lacks: guard zones around buffers, and NVIDIA's instructions."""

import numpy as np
import pyopencl as cl

from toolkit.backends.opencl import runtime
from toolkit.backends.opencl.memory import image as _image
from toolkit.dtypes.scalar import SCALARS
from toolkit.kernel import U32

ZONE = 4096
_FACTORS = {"f16": "float16", "bf16": "bfloat16", "s8": "int8", "u8": "uint8"}


class Guards:
    """Allocates buffers full of NaN, between zones of it."""

    def __init__(self):
        self.buffers = []

    def allocate(self, device, nbytes):
        on, nbytes = runtime.device(device), max(nbytes, 1)
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        whole = cl.Buffer(on.context, flags, hostbuf=np.full(nbytes + 2 * ZONE, 255, "u1"))
        self.buffers.append((on.queue, whole))
        return whole.get_sub_region(ZONE, nbytes)

    def image(self, device, buffer, *format):
        """PoCL makes no images of sub-buffers."""
        on = runtime.device(device)
        copy = cl.Buffer(on.context, cl.mem_flags.READ_WRITE, buffer.size)
        cl.enqueue_copy(on.queue, copy, buffer)
        return _image(device, copy, *format)

    def are_intact(self):
        for queue, whole in self.buffers:
            found = np.empty(whole.size, "u1")
            cl.enqueue_copy(queue, found, whole)
            if (found[:ZONE] != 255).any() or (found[-ZONE:] != 255).any():
                return False
        return True


def _publish(k, words):
    """Show six words or fewer to the warp. Returns where the warp's words are, and our lane."""
    if not hasattr(k, "exchange"):
        k.exchange = k.array(U32, 6 * k.group[0] * k.group[1], "local")
    me = k.work_item("local_id", 0) + k.work_item("local_id", 1) * k.group[0]
    for i, word in enumerate(words):
        k.exchange[6 * me + i] = word
    k.barrier()
    return k.exchange + me // 32 * (6 * 32), me % 32


def load(row):
    """`ldmatrix`, as the PTX manual describes it."""
    k = row.k
    warp, lane = _publish(k, [k.load(row.view(U32) + i, 1, None) for i in range(4)])
    words = [warp[6 * (8 * square + lane // 4) + lane % 4] for square in range(4)]
    k.barrier()
    return words


def multiply(k, types, sums, a, b):
    """`mma.sync`, by the PTX manual's fragment layouts."""
    warp, lane = _publish(k, [*a, *b])
    left, right = (SCALARS[_FACTORS[name]] for name in types.split("."))
    for step in k.range(8):
        member, half = step % 4, step // 4
        for i, total in enumerate(sums):
            x = warp[6 * (lane // 4 * 4 + member) + 2 * half + i // 2]
            y = warp[6 * ((lane % 4 * 2 + i % 2) * 4 + member) + 4 + half]
            x, y = (t.decode(v.view(t.word)).cast(total.type) for t, v in ((left, x), (right, y)))
            k.statement(f"{total.ref} += {k.fold(lambda p, q: p + q, x * y).ref};")
    k.barrier()


def copy(target, source, count, lanes):
    target.store(0, source.k.load(source, lanes, count))
