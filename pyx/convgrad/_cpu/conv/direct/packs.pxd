# The packs of x and dy, and the tables of their pixels, for y, dx and dw alike.
from libc.stdint cimport int64_t
from libc.string cimport memcmp

from convgrad._cpu.conv.direct.state cimport Direct, Variant, direct_of, in_slice
from convgrad._cpu.conv.in_place cimport (
    can_read_in_place, is_pointwise, pack_in_place, reads_in_place, view_source_as_pack,
)
from convgrad._cpu.conv.plan cimport Plan, Worker
from convgrad._cpu.runtime.integers cimport CACHE_LINE, add_buffer, round_up
from convgrad._cpu.tensor.pack cimport Pack, PackState, lay_out_pack, prefetch_pack, shape_pack
from convgrad._cpu.tensor.prologue cimport Source
from convgrad._cpu.tensor.strided cimport BATCH, CHANNEL, CHANNELS_ADJACENT, DEPTH, HEIGHT, WIDTH, Box


cdef enum:
    OVERREAD_BYTES = 3 * CACHE_LINE  # that the vectors at the end of a pack may read beyond it


cdef inline int64_t pack_pitch(const Pack* pack) noexcept nogil:
    # From the pack of one slice of the summed axis to the next's.
    return round_up(pack.size + OVERREAD_BYTES, CACHE_LINE)


cdef inline int64_t add_pack_buffer(Plan* plan, const Pack* pack) noexcept nogil:
    return add_buffer(&plan.local_bytes, direct_of(plan).config.kr * pack_pitch(pack))


cdef inline void place_source_pack(Plan* plan, const int64_t* extent, bint may_read_in_place) noexcept nogil:
    # Lays out `plan.pack`, for a block of this extent.
    cdef const Direct* direct = direct_of(plan)
    cdef const Variant* variant = direct.variant
    cdef int64_t lanes = 1 if direct.pack_order == CHANNELS_ADJACENT else plan.simd.lanes
    shape_pack(&plan.pack, plan.job.geometry.axis, plan.pack.backward, variant.lane_axis == WIDTH, extent)
    lay_out_pack(&plan.pack, &plan.block, direct.pack_order, extent, lanes)
    plan.pack.padded_lanes = variant.lane_axis != CHANNEL  # it is then read by the vector
    if direct.reads_windows_in_place or (
            may_read_in_place and is_pointwise(plan) and can_read_in_place(plan, plan.source) and variant.can_read
            and variant.can_read(plan, &plan.source.array)):
        view_source_as_pack(&plan.pack, plan.source)
    plan.pack_at = add_pack_buffer(plan, &plan.pack)


cdef inline const char* open_pack(Worker* worker, const Pack* pack, const Source* source, const Box* box, int64_t at,
                                  PackState* states) noexcept nogil:
    # Returns the pack of a box, which it fills at this offset unless the source is read in place.
    if reads_in_place(pack):
        return pack_in_place(pack, source, box)
    direct_of(worker.plan).config.pack_image(worker.plan, pack, source, box, worker.local + at, states)
    return worker.local + at


cdef inline void prefetch_slices(Worker* worker, const Pack* pack, const Source* source, const Box* box,
                                 const Box* current) noexcept nogil:
    # Queues what open_pack will read for `box`, once the `current` one is done.
    cdef Box part
    cdef int64_t slice
    for slice in range(direct_of(worker.plan).config.kr):
        part = in_slice(worker.plan, box, slice)
        prefetch_pack(&worker.block_prefetch, pack, source, &part, current)


cdef inline bint has_pixel_tables(const Worker* worker) noexcept nogil:
    return worker.state[0] != 0


cdef inline bint needs_pixel_tables(Worker* worker, const int64_t* count) noexcept nogil:
    # The tables of pixels serve for as long as the blocks keep their size, which the worker's state remembers.
    cdef int64_t[4] size = [count[BATCH], count[DEPTH], count[HEIGHT], count[WIDTH]]
    if memcmp(size, worker.state, sizeof(size)) == 0:
        return False
    worker.state = size
    return True
