"""y by overlap-save, or with the filter mirrored dx:

    result[out][pixel] = sum over in, tap of w[out][in][tap] * source[in][pixel + tap]

Each input channel is transformed back on its own, and then added to the block, since each has its own levels
(levels.pyx).
"""

from libc.stdint cimport int64_t
from libc.string cimport memset

from convgrad._cpu.conv.fourier.levels cimport EMPTY, IN_TILES, Progress, add_filtered
from convgrad._cpu.conv.fourier.state cimport fourier_of
from convgrad._cpu.conv.fourier.tiles cimport tile_array, tile_box
from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.conv.store cimport store_block
from convgrad._cpu.runtime.team cimport keep_going
from convgrad._cpu.tensor.strided cimport CHANNEL, GROUP, Strided, array_in, pixels_of


cdef void store_tiles(Worker* worker, const Box* box) noexcept nogil:
    # Stores results straight from where the inverse transform has left them.
    cdef Strided results
    cdef Box tile
    cdef int half
    for half in range(2):
        tile = tile_box(worker.plan, box, half)
        results = tile_array(worker.plan, worker.local + worker.plan.pack_at, half)
        if pixels_of(tile.count):
            store_block(worker, &tile, &results)


cdef void make_channel(Worker* worker, const Box* box) noexcept nogil:
    # Computes and stores one output channel of a block.
    cdef const Plan* plan = worker.plan
    cdef Strided block = array_in(&plan.block, worker.local + plan.block_at)
    cdef int64_t spectra = plan.ins * fourier_of(plan).parts
    cdef int64_t first = (box.start[GROUP] * plan.outs + box.start[CHANNEL]) * spectra
    cdef Progress progress = EMPTY
    cdef int64_t spectrum
    for spectrum in range(first, first + spectra):
        if not keep_going(worker.team, worker.thread):
            return
        progress = add_filtered(worker, box, spectrum, progress)
    if progress == IN_TILES:
        store_tiles(worker, box)
        return
    if progress == EMPTY:
        memset(block.data, 0, plan.block_bytes)
    store_block(worker, box, &block)


cdef void fourier_block(Worker* worker, const Box* box) noexcept nogil:
    cdef Box single = box[0]
    cdef int64_t index
    single.count[GROUP] = single.count[CHANNEL] = 1
    for index in range(box.count[GROUP] * box.count[CHANNEL]):
        single.start[GROUP] = box.start[GROUP] + index // box.count[CHANNEL]
        single.start[CHANNEL] = box.start[CHANNEL] + index % box.count[CHANNEL]
        make_channel(worker, &single)
