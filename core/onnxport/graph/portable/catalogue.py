"""The forms, in the order in which they are tried."""

from onnxport.graph.portable import (
    broadcasting,
    folding,
    fourier,
    pooling,
    recurrent,
    resizing,
    sampling,
    sequences,
)

FORMS = (
    sequences.AS_SLICES,
    fourier.STFT_AS_CONVOLUTION,
    fourier.DFT_AS_PRODUCTS,
    folding.AS_CONVOLUTION,
    resizing.AS_PRODUCTS,
    sampling.GRID_AS_GATHERS,
    sampling.DEFORMED_AS_GATHERS,
    recurrent.WITHOUT_LENGTHS,
    recurrent.WITHOUT_ZERO_STATES,
    pooling.WITHOUT_CEIL_MODE,
    broadcasting.EXPANDED_FIRST,
)
