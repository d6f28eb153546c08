# The numbers that suit a processor, with their units; tuning.py has the values, which were found by measurement. They
# shape blocks and choose among algorithms, and so may change the last bits of a result, but no error bound rests on
# them.
#
# A name that ends in _l1, _l2 or _l3 is a share of that cache, and one that ends in _speed is a share of the FMA peak.
from libc.stdint cimport int64_t


cdef enum:
    FMAS_PER_CYCLE = 2  # the peak of one core; each is a whole vector

cdef struct Tuning:
    # ---- For all operations
    double team_cycles  # the least work that pays for waking the team
    double thread_cycles  # and for each further thread
    double split_cycles  # and for each split of a sum
    double conv_team_cycles  # and for a pass of a convolution, whose threads have to share its plan and filter
    double streamed_l3  # a larger result is written past the cache
    double far_filter_l2  # a larger packed filter is prefetched
    double near_images_l3  # a pass with little work for each cell prefetches nothing if its images fit this
    double planar_row_pixels  # the cost of starting a row of a block in a planar image, in pixels
    double interleaved_row_pixels  # and in a channels-last one
    double trimmed_share  # of the cost with all taps, below which those that read only padding are dropped
    double scattering_pixels  # whose products take as long as writing one entry of a dw without those taps
    double columns_block_l2  # for a block of vol2col or col2vol

    # ---- The direct sum: sizes
    double direct_block_l2  # for a block of y or dx, with its pack
    double direct_dw_block_l2  # for the packs of x and dy
    double direct_dw_sums_l2  # for a chunk of dw
    int64_t skipping_block_pixels  # which a block that may skip zeros has room for, whatever those shares are
    int64_t direct_chunk_channels  # in a chunk of y or dx: enough to pay for packing the other operand
    int64_t direct_dw_chunk_channels  # the same for dw
    int64_t pixel_chunk_channels  # the same under pixel lanes
    int64_t direct_pack_channels  # in a pack, at most
    int64_t pixel_pack_channels  # the same under pixel lanes, so that a panel of the pack stays in L1
    int64_t direct_few_pixels  # in a pass, up to which a large filter is packed as it is used, and not kept
    int64_t few_pixels_chunk_channels  # in a chunk of such a pass, whose weights for one pack have to stay in L2
    int64_t direct_dw_run_pixels  # whose panel of dy stays in L1
    int64_t memory_bound_products  # for each element of dy, up to which reading dy twice would show

    # ---- Moves: estimates. These and the cycles of the plain sums below were fitted to times of all variants together,
    # on 700 random layers.
    double block_start_cycles  # for each group, or vector of groups, that has blocks of its own
    double move_start_cycles  # for one call of `move`, or one segment of a row of windows
    double run_start_cycles  # for one run of elements
    double copy_cycles  # for a vector
    double transpose_cycles  # likewise
    double partial_transpose_cycles  # and in a square that is not full
    double gather_cycles  # for one element
    double shared_line_cycles  # for a cache line of one group's channels, where each pixel has those of all groups
    double fetch_cycles  # for a cache line of the source that is read where it lies
    double weight_read_cycles  # for one weight that is read where it lies,
    double weight_copy_cycles  # that is packed in its order,
    double weight_transpose_cycles  # or in another
    double weight_in_cache_cycles  # and for one that is packed just before its use

    # ---- The direct sum: estimates
    double one_vector_speed  # of a microkernel one vector wide, which loads more for each product
    double group_lanes_speed  # of one that loads both factors as vectors
    double in_place_speed  # of one that finds its windows in the source, and not in a pack
    double inner_speed  # of one that also sums its lanes
    double sum_start_cycles  # to start and store a vector of sums
    double pixel_start_cycles  # and under pixel lanes, a vector for each of the microkernel's rows
    double straddling_cycles  # for a load that straddles cache lines, as under pixel lanes
    double fold_cycles  # to add up the lanes of a sum
    double inner_term_cycles  # to start a term of a row, where the lanes are summed
    double transposing_terms  # the cost of storing a vector, in terms of its sum
    double strips_share  # of the time, at most, that strips must leave to be chosen
    double strip_rows  # the cost of starting a strip: so many more rows of its GEMM,
    double strip_start_products  # and so many vectors of products

    # ---- Skipping zeros. These never change a result.
    double sparse_panel_l1  # for the packed part of the other factor
    double sparse_max_share  # of values that are not 0, above which a factor is not even considered
    double sparse_load_cycles  # for each load of the microkernel that skips
    double sparse_line_cycles  # to start a line of sums, which follows a mispredicted branch
    double sparse_read_cycles  # for a vector that is marked, packed or carried
    double sparse_transpose_cycles  # and more, if it is transposed

    # ---- Products of integers
    double integer_speed  # of the microkernel
    double quantizing_cycles  # for a vector of either factor
    double stepping_cycles  # to apply the steps to a vector of sums, and add that to C
    double checking_cycles  # to take the energy of a vector of dw
    double integer_start_cycles  # for a pass, to look at the values and to plan again
    double integer_share  # of the cycles of what "auto" would run, at most, that they may take
    double integer_min_share  # of values that are not 0, below which skipping the others is faster
    double integer_dw_min_share  # the same for dw
    int64_t integer_block_pixels  # of a phase, which a block has room for, to pay for quantising the filter
    double integer_rows_l2  # for the rows of A that are quantised at a time

    # ---- The depthwise stencil: sizes
    double depthwise_block_l2  # for a block under channel lanes
    double depthwise_rows_l2  # for a block of several small planes under row lanes
    double depthwise_plane_l2  # for a block of one large plane
    double depthwise_weights_l2  # for a chunk's packed weights
    double depthwise_band_l1  # for the rows under the kernel
    int64_t depthwise_chunk_channels  # in a chunk, at most
    double read_ahead_lines  # to fetch per vector of outputs, above which the next block is read and not prefetched

    # ---- The depthwise stencil: estimates
    double stencil_speed
    double stencil_tile_cycles  # to start and store a tile of outputs
    double stencil_dw_tile_cycles  # and one that also sums dw
    double stencil_run_cycles  # to start a run of taps in it
    double stencil_mask_cycles  # for a pixel whose last vector is not full
    double stencil_line_cycles  # to start a line of them
    double stencil_listing_cycles  # for a tap, where the runs are listed again

    # ---- Winograd's method: estimates
    double winograd_start_cycles  # per pass
    double transform_cycles  # per vector of channels and position of a tile, for the images
    double decomposed_transform_cycles  # the same where both axes are transformed, and the filter is decomposed
    double filter_transform_cycles  # the same for the filter
    double far_filter_speed  # of the products, where the transformed filter is larger than L2
    double winograd_share  # of the plain sum's cycles, at most, that it may take on ordinary data
    double subdivided_share  # and on data for which every tile has to be subdivided

    # ---- Winograd's method: sizes
    double winograd_block_l2  # for a block of y or dx in the transformed domain
    double winograd_dw_block_l2  # and for one of dw
    double winograd_block_bytes  # the most that each may take, if it needs more to reach the tiles below
    double winograd_dw_block_bytes
    int64_t winograd_pack_channels  # in a pack, at most
    int64_t winograd_few_tiles  # in a pass, up to which a large filter is transformed as it is used
    int64_t near_filter_tiles  # in a block, at least, to pay for reading a transformed filter that fits L2
    int64_t far_filter_tiles  # or one that does not
    int64_t winograd_dw_tiles  # or the sums of dw
    int64_t winograd_dw_row_bytes  # of a chunk's output channels
    int64_t winograd_dw_sums_bytes  # of a chunk's transformed sums

    # ---- The Fourier method. A transform of n points has log2(n) levels.
    double fourier_level_cycles  # for a vector of points, there and back, at each level
    double fourier_start_levels  # what packing, the magnitudes, the transposes and the store add, in levels
    double fourier_far_levels  # and what tiles that outgrow L2 add
    double fourier_row_points  # a row or column of this many points adds one level, for its start
    double fourier_risked_share  # of the plain sum's cycles, the most that a transform may take if it could be in vain
    double fourier_float64_gain  # over the plain sum, from which a non-negative filter is transformed in float64
    double signal_speed  # of a plain sum along one channel of a signal; in vectors of products a cycle, here
