"""The ops of TVM's CUDA backend that rules use beside its PTX instructions."""

from tvm.backend.cuda.op import cuda_cta_sync as cta_sync
from tvm.backend.cuda.op import cuda_elect_sync as elect_sync
from tvm.backend.cuda.op import cuda_get_tmem_addr as get_tmem_addr
from tvm.backend.cuda.op import cuda_mbarrier_wait as mbarrier_wait
from tvm.backend.cuda.op import cuda_mbarrier_wait_acquire_cluster as mbarrier_wait_acquire_cluster
from tvm.backend.cuda.op import cuda_mov_sreg as mov_sreg
from tvm.backend.cuda.op import cuda_tcgen05_encode_matrix_descriptor as encode_matrix_descriptor
from tvm.backend.cuda.op import cuda_wait_until as wait_until
from tvm.backend.cuda.op import cuda_warp_sync as warp_sync
from tvm.backend.cuda.op import cuda_wgmma_encode_matrix_descriptor as encode_wgmma_descriptor
from tvm.backend.cuda.ptx import table

__all__ = [
    "cta_sync",
    "elect_sync",
    "encode_matrix_descriptor",
    "encode_wgmma_descriptor",
    "get_tmem_addr",
    "mbarrier_wait",
    "mbarrier_wait_acquire_cluster",
    "mov_sreg",
    "table",
    "wait_until",
    "warp_sync",
]
