// Clusters, mbarriers, asynchronous copies, and the warp's matrix instructions.
struct alignas(64) TensorMap {
  char bytes[128];
};

extern "C" __global__ void __cluster_dims__(2)
    copies(int* data, const __grid_constant__ TensorMap map) {
  __shared__ alignas(1024) int tile[1024];
  __shared__ long long barrier;
  unsigned t = threadIdx.x, at = __cvta_generic_to_shared(tile);
  unsigned bar = __cvta_generic_to_shared(&barrier), peer_at, peer_bar;
  if (t == 0) asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(bar));
  asm volatile(
      "fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;");
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(peer_at) : "r"(at), "r"(blockIdx.x ^ 1));
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(peer_bar) : "r"(bar), "r"(blockIdx.x ^ 1));
  if (t == 0) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared.b64 _, [%1], 1284;\n"
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%2, {0, 2}], [%1];\n"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0+1024], [%3], 256, [%1];\n"
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%4+1280], 7, [%5];" ::"r"(at),
        "r"(bar), "l"(&map), "l"(data), "r"(peer_at), "r"(peer_bar));
  }
  asm volatile(
      "cp.async.cg.shared.global [%0+2048], [%1], 16; cp.async.commit_group; cp.async.wait_group "
      "0;\n"
      "{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%2], 0; @!p bra again; }\n"
      "{ .reg .b32 r<4>; .reg .f32 f<4>;\n"
      "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {r0, r1, r2, r3}, [%0+2048];\n"
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
      " {f0, f1, f2, f3}, {r0, r1, r2, r3}, {r0, r1}, {0f00000000, 0f00000000, 0f00000000, "
      "0f00000000};\n"
      "mov.b32 r0, f0; stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%0+2048], {r0}; }\n"
      "fence.proxy.async; barrier.cluster.arrive; barrier.cluster.wait;" ::"r"(at + 16 * t),
      "l"(data + 4 * t), "r"(bar));
  if (t == 0) {
    asm volatile(
        "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.s32 [%0+4096], [%1], 512;\n"
        "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::"l"(data),
        "r"(at));
  }
}
