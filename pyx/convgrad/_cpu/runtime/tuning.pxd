# The numbers that suit a processor, with their units; tuning.py has the values. They shape blocks and choose among
# algorithms, and so may change the last bits of a result, but no error bound rests on them.
from libc.stdint cimport int64_t


cdef struct Tuning:
    double team_cycles, thread_cycles, split_cycles  # the least work that pays for a team, a thread, a cut of a sum
    double streamed_l3  # share of L3 from which a result is written past the cache
    double far_filter_l2  # share of L2 from which a packed filter is prefetched
    double planar_row_pixels, interleaved_row_pixels  # the cost of starting a row of a block
    double trimmed_share  # of the taps, at most, for leaving out the others to pay for writing dw twice
    double scattering_pixels  # whose products take as long as writing an entry of a trimmed dw
    double columns_block_l2  # share of L2 for a block of vol2col or col2vol

    double direct_block_l2, direct_dw_block_l2, direct_dw_sums_l2  # shares of L2
    int64_t direct_chunk_channels  # enough to pay for packing the other operand
    int64_t direct_pack_channels, pixel_pack_channels  # at most; the latter keep a panel of the pack in L1
    int64_t direct_dw_run_pixels  # whose panel of dy stays in L1
    int64_t memory_bound_products  # per element of dy, up to which reading it twice would show
    double group_lanes_speed, straddling_speed, stencil_speed  # as shares of channel lanes'
    double phase_cost  # to pixel lanes, as a share of their time, per root of the number of phases
    double one_vector_speed  # of a microkernel so narrow, which loads more for each product
    double strips_share  # of the time, at most, for strips to be chosen
    double strip_rows, strip_start_products  # the costs of starting a strip, in pixels of it and in vectors
    double strip_block_pixels  # that a block is taken to have
    double transposing_terms, gathering_terms  # the costs of transposing a vector, and of gathering a value
    double least_dot_gain  # the ratio from which pairing bfloat16 pays

    double depthwise_rows_l2, depthwise_plane_l2, depthwise_block_l2, depthwise_weights_l2  # shares of L2
    double depthwise_band_l1  # share of L1 for the rows under the kernel
    int64_t depthwise_chunk_channels
    double read_ahead_lines  # per vector of outputs, above which the next block is read rather than prefetched
    double stencil_start_rows  # the cost of starting a plane under row lanes
    double stencil_start_taps, depthwise_transposing_taps  # the costs of an output, and of moving it into the lanes

    double winograd_start_cycles  # per pass
    double transform_cycles, filter_transform_cycles  # per vector and position
    double parted_transform_cycles  # the same where both axes are transformed, in parts
    double far_filter_speed  # of the products, where the transformed filter is larger than L2
    double winograd_share, split_share  # of the plain sum's cycles, for a scheme, and for it with all tiles split
    double winograd_block_l2, winograd_dw_block_l2  # shares of L2
    double winograd_block_bytes, winograd_dw_block_bytes  # at most
    int64_t winograd_pack_channels
    int64_t few_tiles  # per pass, up to which a large filter is transformed as it is used
    int64_t near_filter_tiles, far_filter_tiles, winograd_dw_tiles  # per block, to pay for reading the filter or sums
    int64_t winograd_dw_row_bytes, winograd_dw_sums_bytes  # of a chunk
    double fourier_level_cycles  # of a vector of points, there and back, for each doubling of the transform
    double fourier_start_levels  # what packing, the peaks, the transposes and the store add to those doublings
    double fourier_far_levels  # and what tiles that outgrow L2 add
    double fourier_row_points  # a row or column of this many points adds one more, for its start
    double risked_share  # of the plain sum's time, the most that a transform may take if it could be in vain
    double widening_gain  # over the plain sum, from which filters with no negative weight are transformed in float64
    double signal_speed  # in vectors of products a cycle, of the plain sum along one channel of a signal
