# The sizes that each struct of convgrad.h has had, oldest first, and then 0.
# When a struct grows, append an entry that names its new last field.
cdef extern from * nogil:
    """
    #include <stdalign.h>
    #include "convgrad.h"
    #define ENDING_IN(type, last) \\
        ((offsetof(type, last) + sizeof(((type *)0)->last) + alignof(type) - 1) / alignof(type) * alignof(type))
    #define SIZES(...) ((const size_t[]){__VA_ARGS__, 0})

    #define CONTEXT_SIZES SIZES(ENDING_IN(convgrad_context, message), ENDING_IN(convgrad_context, lend_argument))
    #define CONV_OPTIONS_SIZES SIZES(ENDING_IN(convgrad_conv_options, accumulate), \\
                                     ENDING_IN(convgrad_conv_options, padding_mode))
    #define COLUMNS_OPTIONS_SIZES SIZES(ENDING_IN(convgrad_columns_options, accumulate), \\
                                        ENDING_IN(convgrad_columns_options, padding_mode))
    #define SLICE_OPTIONS_SIZES SIZES(ENDING_IN(convgrad_slice_options, accumulate))
    #define PRELU_OPTIONS_SIZES SIZES(ENDING_IN(convgrad_prelu_options, accumulate))
    #define UNIT_OPTIONS_SIZES SIZES(ENDING_IN(convgrad_unit_options, accumulate), \\
                                     ENDING_IN(convgrad_unit_options, activation))
    #define BRANCH_SIZES SIZES(ENDING_IN(convgrad_branch, dbias), ENDING_IN(convgrad_branch, added))
    #define NORM_SIZES SIZES(ENDING_IN(convgrad_norm, dbias))
    """
    const size_t* CONTEXT_SIZES
    const size_t* CONV_OPTIONS_SIZES
    const size_t* COLUMNS_OPTIONS_SIZES
    const size_t* SLICE_OPTIONS_SIZES
    const size_t* PRELU_OPTIONS_SIZES
    const size_t* UNIT_OPTIONS_SIZES
    const size_t* BRANCH_SIZES
    const size_t* NORM_SIZES
