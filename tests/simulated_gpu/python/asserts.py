"""The asserts of torch 2.14's CUDA kernels. They owe nothing to lastgood's own table, so that they can contradict it.

A kernel asserts where the CPU's raises, unless its entry has a test of its own.
"""

import itertools

from simulated_gpu import runtime

_CLASSES = "t >= 0 && t < n_classes"
_SCATTER = "ScatterGatherKernel.cu:203: operator()"
_IN_DIMENSION = "idx_dim >= 0 && idx_dim < index_size && "
_ADVANCED = "IndexKernel.cu:111: operator()", '-sizes[i] <= index && index < sizes[i] && "index out of bounds"'
_TAKE = "IndexKernel.cu:343: operator()", 'idx < numel && idx >= -numel && "cuda_take_put_kernel() index out of bounds"'
_BAG = "EmbeddingBag.cu:148: EmbeddingBag_updateOutputKernel_sum_mean"
_GROUPS = "GroupMMCommon.cuh:51: prepare_grouped_gemm_data"


def _nll_loss(reducing, each):
    return lambda given: (reducing, _CLASSES) if given["reduction"] else (each, _CLASSES.replace("t ", "cur_target "))


def _binary_cross_entropy(given):
    if ((given["self"] >= 0) & (given["self"] <= 1)).all():
        return "Loss.cu:90: operator()", "target_val >= zero && target_val <= one"
    return "Loss.cu:89: operator()", "input_val >= zero && input_val <= one"


def _index_select(given):
    if given["index"].numel() <= 16:
        return "Indexing.cu:1558: indexSelectSmallIndex", "srcIndex < srcSelectDimSize"
    condition = 'ind >=0 && ind < ind_dim_size && "vectorized gather kernel index out of bounds"'
    return "IndexKernelUtils.cu:19: vectorized_gather_kernel", condition


def _scatter(given):
    if "value" in given:
        return "ScatterGatherKernel.cu:450: operator()", f'{_IN_DIMENSION}"index out of bounds"'
    return _SCATTER, f'{_IN_DIMENSION}"scatter gather kernel index out of bounds"'


def _multinomial(given):
    if (given["self"] < 0).any():
        return "MultinomialKernel.cu:60: renormRowsL1", "!(val < zero)"
    return "MultinomialKernel.cu:112: binarySearchForMultinomial", "cumdist[size - 1] > static_cast<scalar_t>(0)"


def _repeat_interleave(given):
    if given.get("output_size") not in (None, int(given["repeats"].sum())):
        return "Repeat.cu:20: compute_cuda_kernel", "result_size == cumsum_ptr[size - 1]"
    return "Repeat.cu:36: compute_cuda_kernel", "repeat >= 0 && start >= 0 && end <= result_size"


_WHERE_THE_CPU_RAISES = {
    "nll_loss_forward": _nll_loss(
        "Loss.cu:244: nll_loss_forward_reduce_cuda_kernel_2d", "Loss.cu:179: nll_loss_forward_no_reduce_cuda_kernel"
    ),
    "nll_loss2d_forward": _nll_loss(
        "NLLLoss2d.cu:108: nll_loss2d_forward_kernel", "NLLLoss2d.cu:75: nll_loss2d_forward_no_reduce_kernel"
    ),
    "multi_margin_loss": (
        "MultiMarginLoss.cu:34: MultiMarginLoss_forward_kernel",
        'target_k >= 0 && target_k < dim && "target index is out of bounds"',
    ),
    "binary_cross_entropy": _binary_cross_entropy,
    "index_select": _index_select,
    "sparse index_select": (
        "TensorShape.cu:1: operator()",
        'idx >= -size && idx < size && "index_select(): index out of bounds"',
    ),
    "embedding_renorm": (
        "Embedding.cu:252: embedding_renorm_wrap_indices_kernel",
        'index >= -num_weights && index < num_weights && "embedding_renorm_: index out of bounds"',
    ),
    **dict.fromkeys(
        ("_embedding_bag", "_embedding_bag_forward_only"),
        (_BAG, '!has_invalid_index && "Invalid input index in EmbeddingBag: index out of range [0, numRows)"'),
    ),
    **dict.fromkeys(("index", "_index_put_impl"), _ADVANCED),
    **dict.fromkeys(("gather", "scatter", "scatter_add", "scatter_reduce"), _scatter),
    **dict.fromkeys(
        ("index_add", "index_reduce"), ("Indexing.cu:1035: indexFuncSmallIndex", "dstIndex < dstAddDimSize")
    ),
    "index_copy": (
        "IndexKernel.cu:193: operator()",
        'idx >= 0 && idx < self_dim_size && "index_copy_(): index out of bounds"',
    ),
    "index_fill": (
        "IndexKernel.cu:154: operator()",
        'idx >= -self_dim_size && idx < self_dim_size && "index out of bounds"',
    ),
    **dict.fromkeys(("take", "put"), _TAKE),
    "max_unpool2d": ("MaxUnpooling.cu:47: max_unpooling2d_forward_kernel", "maxind >= 0 && maxind < outputImageSize"),
    "max_unpool3d": ("MaxUnpooling.cu:69: max_unpooling3d_forward_kernel", "index >= 0 && index < outputImageSize"),
    "multinomial": _multinomial,
    "bernoulli": ("DistributionTemplates.h:640: operator()", "0 <= p1 && p1 <= 1"),
    "poisson": (
        "Distributions.cu:49: operator()",
        'lambda >= 0 && "invalid Poisson rate, expected rate to be non-negative"',
    ),
    "masked_scatter": ("IndexKernel.cu:404: masked_scatter_size_check", "totalElements <= srcSize"),
    "repeat_interleave": _repeat_interleave,
    "_assert_async": lambda given: ("TensorCompare.cu:121: _assert_async_cuda_kernel", given.get("assert_msg", "")),
}


def _bags(given):
    ends = [*given["offsets"].tolist()[1:], len(given["indices"])]
    return (_BAG, "end >= begin") if any(end < begin for begin, end in itertools.pairwise([0, *ends])) else None


def _segments(given):
    is_bad = given.get("lengths") is not None and bool((given["lengths"] < 0).any())
    return ("SegmentReduce.cu:110: segment_reduce_forward_kernel", "lengths_data[lengths_idx] >= 0") if is_bad else None


def _groups(given):
    ends, left, right = [] if given.get("offs") is None else given["offs"].tolist(), given["self"], given["mat2"]
    if any(end < start for start, end in itertools.pairwise([0, *ends])):
        return _GROUPS, r'delta >=0 && "expected gemm dimension to be greater or equal 0\n"'
    size = right.shape[-1] if left.dim() == 3 else left.shape[right.dim() == 2]
    too_far = r'offs[tid] <= tensor_size && "expected offset to be less than tensor size\n"'
    return (_GROUPS, too_far) if max(ends, default=0) > size else None


_OWN_TESTS = {
    **dict.fromkeys(("_embedding_bag", "_embedding_bag_forward_only"), _bags),
    "segment_reduce": _segments,
    "_grouped_mm": _groups,
}


def checked(name, given, compute):
    """Returns what `compute` does. After an assert that is None, unless the CPU can compute it all the same."""
    name = name.removesuffix("_")
    if name in _OWN_TESTS and (failed := _OWN_TESTS[name](given)):
        runtime.fail_assert(*failed)
        return compute() if name == "_grouped_mm" else None
    try:
        return compute()
    except (IndexError, RuntimeError) as error:
        if isinstance(error, NotImplementedError) or (entry := _WHERE_THE_CPU_RAISES.get(name)) is None:
            raise
    return runtime.fail_assert(*(entry(given) if callable(entry) else entry))
