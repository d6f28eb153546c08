"""dw[tap] = the sum over o of dy[o] * x[o + tap], as the sum over blocks of X * conj(DY) in the spectrum.

The real part of its inverse has what both tiles of the blocks give. The imaginary part pairs them crosswise.
"""

from libc.string cimport memset

from convgrad._cpu.conv.fourier.state cimport Fourier, fourier_of
from convgrad._cpu.conv.fourier.tiles cimport fill_tiles, transform
from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.kernels.leaves cimport CORRELATE, FROM_SPECTRUM, TO_SPECTRUM, WRITE
from convgrad._cpu.tensor.pack cimport Pack, shape_plain_pack
from convgrad._cpu.tensor.strided cimport CHANNEL, PACK, PLANAR, Strided, array_in, lay_out, move


cdef void correlate_block(Worker* worker, const Box* box) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef const Fourier* fourier = fourier_of(plan)
    cdef Pack plain = plan.pack
    cdef Box read = box[0]
    if worker.fresh:
        memset(worker.own + fourier.sums_at, 0, fourier.spectrum_bytes)
    shape_plain_pack(&plain, plan.job.geometry.axis)
    fill_tiles(plan, &plain, &plan.job.dy, box, worker.own, worker.filled)
    transform(plan, TO_SPECTRUM, worker.own + fourier.spectrum_at, worker.shared, worker.own)
    read.start[CHANNEL] = worker.first_row // plan.taps
    fill_tiles(plan, &plan.pack, &plan.job.x, &read, worker.own, worker.filled)
    transform(plan, CORRELATE, worker.own + fourier.spectrum_at, worker.shared, worker.own)


cdef void collect_filter(Worker* worker, const Box* _box) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef Strided tile = array_in(&plan.pack.layout, worker.own + plan.at.pack)
    cdef Strided sums = array_in(&plan.block, worker.own + plan.sums.at)
    cdef Box taps
    taps.count[:] = [1, 1, 1, plan.job.geometry.axis[0].kernel, plan.job.geometry.axis[1].kernel,
                     plan.job.geometry.axis[2].kernel]
    transform(plan, FROM_SPECTRUM, worker.own + fourier_of(plan).spectrum_at, worker.shared, worker.own)
    lay_out(&sums, PLANAR, taps.count, 1)
    move(plan.leaves, &tile, &sums, taps.count, PACK, WRITE)
