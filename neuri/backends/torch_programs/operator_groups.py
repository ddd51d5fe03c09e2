"""Groups of ATen operators that their schemas and tags do not tell apart."""

from neuri.backends.torch_programs.dispatch import names

UNINITIALISED = names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")

# They read no element of any operand.
READ_NO_VALUES = UNINITIALISED | names("""
    zeros_like ones_like full_like rand_like randn_like randint_like new_zeros new_ones new_full
    is_same_size is_set_to sym_size sym_stride sym_numel sym_storage_offset
""")

# They address the storage of their first operand, whatever its own strides.
ADDRESS_STORAGE = names("as_strided as_strided_copy as_strided_scatter _reshape_alias_copy")

# Each element of a result is an element of an operand or a constant, bit for bit.
COPY_VALUES = (
    READ_NO_VALUES
    | ADDRESS_STORAGE
    | names("""
    clone copy _to_copy lift_fresh_copy cat stack flip roll rot90 repeat tril triu where
    zero zeros ones full fill eye scalar_tensor index _unsafe_index index_select gather take
    embedding masked_select masked_fill masked_scatter index_fill index_copy index_put scatter put
    select_scatter slice_scatter diagonal_scatter diag_embed block_diag complex constant_pad_nd
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d pixel_shuffle pixel_unshuffle channel_shuffle im2col max_unpool2d
    max_unpool3d upsample_nearest1d upsample_nearest2d upsample_nearest3d select_backward
    slice_backward diagonal_backward alias_copy view_copy expand_copy permute_copy t_copy
    transpose_copy squeeze_copy unsqueeze_copy narrow_copy diagonal_copy unfold_copy unbind_copy
    split_with_sizes_copy
""")
)

# They round nothing, but the sign of a zero or of a NaN in their results is open.
EXACT = names("""
    abs neg sign floor ceil trunc relu threshold threshold_backward hardtanh clamp clamp_min
    clamp_max maximum minimum fmax fmin max min amax amin aminmax cummax cummin sort topk kthvalue
    median nanmedian mode _unique2 unique_dim unique_consecutive nan_to_num copysign
    max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d
""")

# On integers they compute fractions, and may round them on the way or only at the end.
INTERPOLATE = names("""
    upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa _upsample_lanczos2d_aa linspace logspace
""")

# They subtract a mean from their first operand, which cancels if its elements are equal.
SUBTRACT_MEAN = names("""
    var std var_mean std_mean native_layer_norm native_group_norm native_batch_norm
    _native_batch_norm_legit _native_batch_norm_legit_no_training _batch_norm_with_update
    cudnn_batch_norm native_layer_norm_backward native_group_norm_backward
    native_batch_norm_backward
""")
