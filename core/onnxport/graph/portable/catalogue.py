"""The portable rules, in the order in which they are tried on a target that fails."""

from onnxport.graph.portable import (
    float64_functions,
    fourier,
    images,
    recurrent,
    sampling,
    sequences,
    small_integers,
)

PORTABLE_RULES = (
    sequences.AS_SLICES,
    fourier.STFT_AS_CONVOLUTION,
    fourier.DFT_AS_PRODUCTS,
    images.COL2IM_AS_CONVOLUTION,
    images.RESIZE_AS_PRODUCTS,
    sampling.GRID_AS_GATHERS,
    sampling.DEFORMED_AS_GATHERS,
    recurrent.WITHOUT_LENGTHS,
    recurrent.WITHOUT_ZERO_STATES,
    images.POOL_WITHOUT_CEIL_MODE,
    images.SUMMAND_EXPANDED,
)

MISSING_KERNELS = (small_integers.WIDENED, float64_functions.SPELLED_OUT)
"""These are for a file that ONNX Runtime itself does not load."""
