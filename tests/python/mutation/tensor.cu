// Tensor memory: allocation, a copy, an MMA, a load and a store.
extern "C" __global__ void tensor(int* data) {
  __shared__ alignas(1024) int tile[1024];
  __shared__ long long barrier;
  __shared__ unsigned slot;
  unsigned t = threadIdx.x, bar = __cvta_generic_to_shared(&barrier), a, b;
  for (int i = t; i < 1024; i += 128) tile[i] = data[i];
  if (t == 0) asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(bar));
  if (t < 32) {
    asm volatile(
        "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], 32;\n"
        "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;" ::"l"(
            __cvta_generic_to_shared(&slot))
        : "memory");
  }
  asm volatile("fence.proxy.async; bar.sync 0; tcgen05.fence::after_thread_sync;" ::: "memory");
  unsigned long long matrix = __cvta_generic_to_shared(tile) >> 4 | 0x400800800000ull;
  if (t == 0) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, 0, 0;\n"
        "tcgen05.cp.cta_group::1.128x256b [%0+16], %1;\n"
        "tcgen05.mma.cta_group::1.kind::f16 [%0], %1, %1, 0x8040010, p;\n"
        "tcgen05.mma.cta_group::1.kind::f16 [%0], [%0+16], %1, 0x8040010, !p;\n"
        "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%2]; }" ::"r"(slot),
        "l"(matrix), "r"(bar));
  }
  asm volatile(
      "{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%3], 0; @!p bra again; }\n"
      "tcgen05.fence::after_thread_sync;\n"
      "tcgen05.ld.sync.aligned.32x32b.x2.b32 {%0, %1}, [%2]; tcgen05.wait::ld.sync.aligned;\n"
      "tcgen05.st.sync.aligned.16x128b.x1.b32 [%2], {%1, %0}; tcgen05.wait::st.sync.aligned;\n"
      "tcgen05.fence::before_thread_sync; bar.sync 0;"
      : "=r"(a), "=r"(b)
      : "r"(slot + (t / 32 << 21)), "r"(bar));
  data[1024 + 128 * blockIdx.x + t] = a ^ b;
  if (t < 32) asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, 32;" ::"r"(slot));
}
