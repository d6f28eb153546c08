"""Decides which blocks Winograd's method may add to dw.

F(4, 3) multiplies each pixel of dy by every cell of its tile, and the products that do not belong cancel only up to
rounding. So a fill value beside a masked pixel would leave its error in dw, though the formula multiplies it by 0:

    x     1   1   1   1   1   1e20
    dy    1   1   1   0                  only the last window has the last cell

With all values taken as peaks, their largest magnitudes over the channels, a block is summed plainly if

    the sum over pixels of (the peak of x in the tile * dy)^2

is far above the same sum with the peak of x in the pixel's own window, or if that is not finite. F(2, r) forms no
product that does not belong, so there only the second condition matters.

The verdict takes in all channels of a group, since the chunks follow the number of threads and the bits must not.
Where a group has several chunks, a pass of its own therefore takes the sums first, image by image.
"""

from libc.math cimport INFINITY
from libc.stdint cimport int64_t

from convgrad._cpu.conv.plan cimport cycles_to_share
from convgrad._cpu.conv.winograd.peaks cimport (
    TileSide, can_take_peaks_in_place, cell_count, down_or_other_axis, plan_peaks, safe_magnitude, side_of,
    take_cell_peaks, take_cell_peaks_in_place, take_window_peaks,
)
from convgrad._cpu.conv.winograd.tiles cimport Tiling, count_tiles, round_to_tiles, tile_corner, tiling_of
from convgrad._cpu.conv.worker cimport begin_worker
from convgrad._cpu.kernels.simd cimport Simd
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport add_buffer
from convgrad._cpu.runtime.team cimport run_tasks, threads_for
from convgrad._cpu.tensor.blocking cimport place_block
from convgrad._cpu.tensor.pack cimport Pack, fill_pack
from convgrad._cpu.tensor.prologue cimport Source
from convgrad._cpu.tensor.strided cimport AXES, BATCH, CHANNEL, DEPTH, GROUP, HEIGHT, WIDTH, get_real

# Between the two sums. The error grows with the root of this, and F(4x4, 3x3) on even data has a fifth of the bound.
cdef double MAX_RATIO = 8
cdef double MIN_SUM = 1e-280  # below which the squares may have underflowed

# Sums over some images of a block.
cdef struct Products:
    double in_tiles  # of (the peak of x in the tile * dy)^2
    double in_windows  # of (the peak of x in the window * dy)^2
    double unsquared  # of each tile's peak of x times its peak of dy, which is 0 only if all products are


cdef inline int64_t screening_tasks(const Plan* plan) noexcept nogil:
    # They are [group][block][image].
    return plan.job.geometry.groups * plan.blocks.count * plan.blocks.extent[BATCH]


cdef void plan_screening(Plan* plan) noexcept nogil:
    # Both packs must have been laid out.
    require(tiling_of(plan).dy_pack.size > 0)
    cdef Tiling* tiling = tiling_of(plan)
    plan_peaks(plan)
    tiling.dy_peaks_at = add_buffer(&plan.local_bytes, cell_count(&tiling.dy_pack) * plan.simd.real_bytes)
    tiling.has_screening_pass = plan.out_chunks * plan.row_chunks > 1
    if tiling.has_screening_pass:
        tiling.products_at = add_buffer(&plan.shared_bytes, screening_tasks(plan) * sizeof(Products))


cdef void take_operand_peaks(Worker* worker, const Box* box, bint of_dy) noexcept nogil:
    # The peaks of the cells of x or of dy, over all channels of the group. A single chunk is left in its pack.
    cdef const Plan* plan = worker.plan
    cdef const Tiling* tiling = tiling_of(plan)
    cdef const Pack* pack = &tiling.dy_pack if of_dy else &plan.pack
    cdef const Source* source = &plan.job.dy if of_dy else plan.source
    cdef char* buffer = worker.local + (tiling.dy_pack_at if of_dy else plan.pack_at)
    cdef char* peaks = worker.local + (tiling.dy_peaks_at if of_dy else tiling.peaks_at)
    cdef int64_t channels = plan.outs if of_dy else plan.ins
    cdef int64_t chunk = plan.chunk_outs if of_dy else tiling.gemm.pack_ins
    cdef Box read = round_to_tiles(plan, box)
    read.start[CHANNEL], read.count[CHANNEL] = 0, channels
    if tiling.has_screening_pass and can_take_peaks_in_place(plan, pack, source):
        take_cell_peaks_in_place(plan.simd, pack, source, &read, peaks)
        return
    while read.start[CHANNEL] < channels:
        read.count[CHANNEL] = min(chunk, channels - read.start[CHANNEL])
        fill_pack(plan.simd, pack, source, &read, buffer, &worker.packs[of_dy])
        take_cell_peaks(plan.simd, pack, buffer, &read, peaks)
        read.start[CHANNEL] += chunk


cdef inline TileSide dy_side_of(const Plan* plan, int axis, int64_t tile) noexcept nogil:
    # As side_of, in the peaks of dy.
    cdef const Tiling* tiling = tiling_of(plan)
    cdef int64_t cell_step = tiling.dy_pack.layout.step[DEPTH + axis] // tiling.dy_pack.layout.step[WIDTH]
    return TileSide(first=tile_corner(plan, axis, tile, False) * cell_step,
                    step=plan.job.geometry.axis[axis].dilation * cell_step,
                    outputs=tiling.result_size[axis], inside=tiling.result_size[axis])


cdef inline void add_tile(const Plan* plan, const char* x_peaks, const char* dy_peaks, const TileSide* x,
                          const TileSide* dy, Products* products) noexcept nogil:
    # Adds one tile to the sums. `x` and `dy` have its sides along the three axes.
    cdef const Simd* simd = plan.simd
    cdef int down = down_or_other_axis(tiling_of(plan)), across = tiling_of(plan).across_axis
    cdef double highest_x = 0, highest_dy = 0, dy_squares = 0, in_windows = 0
    cdef double x_peak, dy_peak
    cdef int64_t row, column
    x_peaks += (x[0].first + x[1].first + x[2].first) * simd.real_bytes
    dy_peaks += (dy[0].first + dy[1].first + dy[2].first) * simd.real_bytes
    for row in range(x[down].outputs):
        for column in range(x[across].outputs):
            x_peak = get_real(simd, x_peaks, row * x[down].step + column * x[across].step)
            dy_peak = get_real(simd, dy_peaks, row * dy[down].step + column * dy[across].step)
            highest_x, highest_dy = max(highest_x, x_peak), max(highest_dy, dy_peak)
            dy_squares += dy_peak * dy_peak
            in_windows += (x_peak * dy_peak) * (x_peak * dy_peak)
    products.in_tiles += highest_x * dy_squares * highest_x
    products.in_windows += in_windows
    products.unsquared += highest_x * highest_dy


cdef inline void add_products(Products* total, const Products* part) noexcept nogil:
    total.in_tiles += part.in_tiles
    total.in_windows += part.in_windows
    total.unsquared += part.unsquared


cdef Products sum_products(Worker* worker, const Box* box) noexcept nogil:
    # Over a box of one group. Each image has sums of its own, so that the total is the same with and without a pass.
    cdef const Plan* plan = worker.plan
    cdef const Tiling* tiling = tiling_of(plan)
    cdef const char* x_peaks = worker.local + tiling.peaks_at
    cdef const char* dy_peaks = worker.local + tiling.dy_peaks_at
    cdef Products total = Products(0, 0, 0)
    cdef Products products
    cdef Box whole = round_to_tiles(plan, box)
    cdef int64_t tiles[AXES]
    cdef int64_t _image, deep, row, column
    cdef TileSide x[3]
    cdef TileSide dy[3]
    take_operand_peaks(worker, box, False)
    take_window_peaks(worker)
    take_operand_peaks(worker, box, True)
    count_tiles(plan, whole.count, False, tiles)
    for _image in range(tiles[BATCH]):
        products = Products(0, 0, 0)
        for deep in range(tiles[DEPTH]):
            x[0], dy[0] = side_of(plan, box, 0, deep), dy_side_of(plan, 0, deep)
            for row in range(tiles[HEIGHT]):
                x[1], dy[1] = side_of(plan, box, 1, row), dy_side_of(plan, 1, row)
                for column in range(tiles[WIDTH]):
                    x[2], dy[2] = side_of(plan, box, 2, column), dy_side_of(plan, 2, column)
                    add_tile(plan, x_peaks, dy_peaks, x, dy, &products)
        add_products(&total, &products)
        x_peaks += tiling.peaks.step[BATCH] * plan.simd.real_bytes
        dy_peaks += tiling.dy_pack.layout.step[BATCH] // tiling.dy_pack.layout.step[WIDTH] * plan.simd.real_bytes
    return total


cdef BlockMethod method_for(const Plan* plan, Products products) noexcept nogil:
    if products.unsquared == 0 and products.in_windows == 0:  # the first may have missed a NaN
        return LEFT_OUT
    cdef bint is_in_range = MIN_SUM < products.in_windows < INFINITY and products.unsquared < safe_magnitude(plan.simd)
    cdef bint is_balanced = tiling_of(plan).outputs == 2 or products.in_tiles <= MAX_RATIO * products.in_windows
    return TRANSFORMED if is_in_range and is_balanced else PLAIN


cdef inline Products* recorded_products(const Worker* worker) noexcept nogil:
    return <Products*>(worker.shared + tiling_of(worker.plan).products_at)


cdef BlockMethod recorded_method(const Worker* worker, const Box* box) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef int64_t first = (box.start[GROUP] * plan.blocks.count + worker.block) * plan.blocks.extent[BATCH]
    cdef Products total = Products(0, 0, 0)
    cdef int64_t image
    for image in range(box.count[BATCH]):
        add_products(&total, recorded_products(worker) + first + image)
    return method_for(plan, total)


cdef void screen_task(const void* args, Team* team, int64_t task, char* local, int thread) noexcept nogil:
    cdef const Plan* plan = <const Plan*>args
    cdef Worker* worker = begin_worker(plan, team, thread, local)
    cdef int64_t image = task % plan.blocks.extent[BATCH]
    cdef int64_t block = task // plan.blocks.extent[BATCH]
    cdef Box box
    place_block(&plan.blocks, block % plan.blocks.count, &box)
    if image < box.count[BATCH]:
        box.start[BATCH], box.count[BATCH] = box.start[BATCH] + image, 1
        box.start[GROUP], box.count[GROUP] = block // plan.blocks.count, 1
        box.start[CHANNEL], box.count[CHANNEL] = 0, plan.outs
        recorded_products(worker)[task] = sum_products(worker, &box)


cdef void screen_blocks(const Plan* plan, Team* team) noexcept nogil:
    # The pass of its own, which records the sums in shared scratch.
    require(tiling_of(plan).has_screening_pass)
    cdef int64_t tasks = screening_tasks(plan)
    cdef int threads = threads_for(team, tasks, cycles_to_share(plan))
    run_tasks(team, screen_task, plan, tasks, 1, threads, plan.cycles / tasks)


cdef BlockMethod pack_and_screen(Worker* worker, const Box* box) noexcept nogil:
    # Returns the block's method. Unless that is LEFT_OUT, the two packs then hold the worker's chunk of the block.
    cdef const Plan* plan = worker.plan
    if not tiling_of(plan).has_screening_pass:
        return method_for(plan, sum_products(worker, box))
    cdef BlockMethod method = recorded_method(worker, box)
    cdef const Tiling* tiling = tiling_of(plan)
    cdef Box read = round_to_tiles(plan, box)
    if method != LEFT_OUT:
        fill_pack(plan.simd, &tiling.dy_pack, &plan.job.dy, &read, worker.local + tiling.dy_pack_at, &worker.packs[1])
        read.start[CHANNEL], read.count[CHANNEL] = worker.first_row // plan.taps, worker.rows // plan.taps
        fill_pack(plan.simd, &plan.pack, plan.source, &read, worker.local + plan.pack_at, &worker.packs[0])
    return method
