// The operator lists of the CPU and of CUDA are merged. That is safe: if a device does not autocast
// an operator, its operands already have the result's dtype, or are promoted to it.
#include "frontend/pt2/autocast.h"

#include "frontend/aten/converter.h"

namespace flambeau {
namespace {

/// The operators that autocast runs in a half type.
constexpr std::string_view kLowered =
    " _convolution _scaled_dot_product_flash_attention _thnn_fused_gru_cell _thnn_fused_lstm_cell"
    " addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc"
    " conv_transpose1d conv_transpose2d conv_transpose3d convolution einsum gru_cell"
    " linalg_multi_dot linalg_vecdot linear lstm_cell matmul mm mv prelu rnn_relu_cell"
    " rnn_tanh_cell scaled_dot_product_attention ";

/// The operators that autocast runs in float32, or in their widest operand's dtype.
constexpr std::string_view kRaised =
    " _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d"
    " _upsample_nearest_exact2d _upsample_nearest_exact3d acos adaptive_avg_pool3d"
    " adaptive_max_pool3d addcdiv addcmul asin atan2 avg_pool3d bilinear binary_cross_entropy"
    " binary_cross_entropy_with_logits cdist cosh cosine_embedding_loss cosine_similarity cross"
    " cross_entropy_loss cumprod cumsum dist dot erfinv exp expm1 frobenius_norm grid_sampler"
    " group_norm hinge_embedding_loss huber_loss index_copy index_put kl_div l1_loss layer_norm"
    " linalg_matrix_norm linalg_vector_norm log log10 log1p log2 log_softmax logsumexp"
    " margin_ranking_loss max_pool3d max_unpool2d max_unpool3d mse_loss multi_margin_loss"
    " multilabel_margin_loss nanquantile native_layer_norm nll_loss nll_loss2d nll_loss_nd norm"
    " nuclear_norm pdist poisson_nll_loss pow prod quantile reciprocal reflection_pad1d"
    " reflection_pad2d renorm replication_pad1d replication_pad2d replication_pad3d rms_norm rsqrt"
    " scatter_add sinh smooth_l1_loss soft_margin_loss softmax softplus sum tan tensordot trace"
    " triplet_margin_loss upsample_bicubic2d upsample_bilinear2d upsample_linear1d"
    " upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d vdot ";

}  // namespace

bool autocasts(std::string_view op, DType result) {
  const std::string word = cat(" ", base_name(op), " ");
  const auto is_in = [&](std::string_view list) {
    return list.find(word) != std::string_view::npos;
  };
  return is_in(kLowered) || (is_in(kRaised) && (result == DType::F32 || result == DType::F64));
}

}  // namespace flambeau
