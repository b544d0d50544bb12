# Generated from the intrinsics' declarations by: python -m tirx_sync.compiler.stub
"""The intrinsics of ``T.ptx``: ``ptx.semaphore.wait`` is ``T.ptx.semaphore.wait``.

Each class is a namespace. One that has a signature is an intrinsic too.
"""

from typing import Any, Literal, TypeAlias

Expr: TypeAlias = Any
"""A TVM expression or buffer, or a Python number that stands for one."""

def atom(dst: Expr, ptr: Expr, value: Expr, *, op: Literal['add', 'min', 'max', 'and', 'or', 'xor', 'inc', 'dec', 'cas', 'exch'] = 'add', sem: Literal['relaxed', 'acquire', 'release', 'acq_rel'] = 'relaxed', scope: Literal['cta', 'cluster', 'gpu', 'sys'] = 'gpu', compare: Expr = None) -> Expr:
    """Combine ``value`` into memory atomically, and leave the old value in ``dst``.

    It needs sm_70 or later.

    ``op="cas"`` stores ``value`` only where the old value equals ``compare``.

    Examples
    --------
    >>> ticket = T.local_scalar("uint32")
    >>> T.ptx.atom(ticket, counter.ptr_to([0]), 1)
    >>> T.ptx.atom(ticket, lock.ptr_to([0]), 1, op="cas", compare=0, sem="acquire")
    """

def atom_scalar(address: Expr, value: Expr, *, sem: Literal['', 'relaxed', 'acquire', 'release', 'acq_rel'] = '', scope: Literal['cta', 'cluster', 'gpu', 'sys', ''] = '', space: Literal['global', 'shared', 'shared::cta', 'shared::cluster'] = 'global', op: Literal['add', 'min', 'max', 'and', 'or', 'xor', 'inc', 'dec', 'exch'], ptx_type: str, cache_hint: Literal['', 'evict_normal', 'evict_first', 'evict_last'] = '', cache_policy: Expr = None) -> Expr:
    """As ``red_scalar``, and give the old value.

    It needs sm_70 or later.

    This is TVM 0.26's spelling. Prefer ``atom``.

    Examples
    --------
    >>> ticket: T.uint32 = T.ptx.atom_scalar(counter.ptr_to([0]), 1, op="add", ptx_type="u32")
    """

class bar:
    @staticmethod
    def arrive(name_bar_id: Expr, thread_count: Expr) -> Expr:
        """Count this warp among a named barrier's ``thread_count`` threads, and go on.

        Examples
        --------
        >>> T.ptx.bar.arrive(1 + warpgroup, 256)
        """

    @staticmethod
    def sync(name_bar_id: Expr, thread_count: Expr) -> Expr:
        """Wait, with the whole warp, until ``thread_count`` threads have reached a named barrier.

        Examples
        --------
        >>> T.ptx.bar.sync(1 + warpgroup, 128)
        """

class barrier:
    class cluster:
        @staticmethod
        def arrive(sem: Literal['', 'release', 'relaxed'] = '', aligned: bool = True) -> Expr:
            """Arrive at the cluster's barrier. It releases unless ``sem="relaxed"``.

            It needs sm_90 or later.

            With ``aligned``, all threads of the warp make the same call.

            Examples
            --------
            >>> T.ptx.barrier.cluster.arrive("relaxed")
            """

        @staticmethod
        def wait(acquire: bool = False, aligned: bool = True) -> Expr:
            """Wait until every thread of the cluster has arrived.

            It needs sm_90 or later.

            The instruction always acquires. Pass ``acquire`` if it guards global memory, so that the
            compiler keeps those loads behind it too.

            Examples
            --------
            >>> T.ptx.barrier.cluster.wait(acquire=True)
            """

    @staticmethod
    def sync(name_bar_id: Expr, thread_count: Expr) -> Expr:
        """As ``bar.sync``, but the lanes of a warp may come by different paths.

        It needs sm_70 or later.

        Examples
        --------
        >>> T.ptx.barrier.sync(1 + warpgroup, 128)
        """

def clc_query_cancel(handle: Expr, *, use_ld_acquire: bool = True) -> Expr:
    """The ``blockIdx.x`` of the first CTA that the answer hands over, or ``0xFFFFFFFF`` for none.

    It needs sm_100 or later.

    It ends with the proxy fence that lets the next answer overwrite ``handle``.

    Examples
    --------
    >>> T.ptx.mbarrier.wait(bar, phase)
    >>> tile: T.uint32 = T.ptx.clc_query_cancel(answer.data)
    """

def clc_try_cancel(handle: Expr, mbar: Expr, *, multicast: bool = True) -> Expr:
    """Ask for the work of a cluster that has not started. One thread of the cluster calls it.

    It needs sm_100 or later.

    The answer, 16 aligned bytes, arrives at ``handle`` and is counted on ``mbar``: in every CTA of
    the cluster, or without ``multicast`` in this one.

    Examples
    --------
    >>> T.ptx.mbarrier.arrive.expect_tx(bar, 16)
    >>> T.ptx.clc_try_cancel(answer.data, bar)
    """

class cp_async:
    """Start a copy of ``cp_size`` bytes. One of 16 bytes goes around L1.

    It needs sm_80 or later.

    Where ``predicate`` is false nothing is copied, or with ``fill_mode="zero"``, zeros are.

    Examples
    --------
    >>> T.ptx.cp_async(tile.ptr_to([tid * 4]), A.ptr_to([tid * 4]), 16)
    >>> T.ptx.cp_async.commit_group()
    >>> T.ptx.cp_async.wait_group(0)
    """

    def __init__(self, dst_ptr: Expr, src_ptr: Expr, cp_size: Literal[4, 8, 16], *, cache_hint: Literal['', 'evict_normal', 'evict_first', 'evict_last'] = '', cache_policy: Expr = None, prefetch_size: Literal[-1, 64, 128, 256] = -1, predicate: Expr = -1, fill_mode: Literal['', 'zero'] = '') -> None: ...

    class bulk:
        @staticmethod
        def commit_group() -> Expr:
            """Make one group of this thread's bulk stores that are in none yet.

            It needs sm_90 or later.

            Examples
            --------
            >>> T.ptx.cp_async.bulk.commit_group()
            """

        @staticmethod
        def s2c(dst_ptr: Expr, src_ptr: Expr, size: Expr, mbar: Expr, *, pred: Expr = None) -> Expr:
            """TVM 0.26's name for ``cp_async_bulk_s2s_cluster``. Prefer that one.

            It needs sm_90 or later.

            Examples
            --------
            >>> T.ptx.cp_async.bulk.s2c(there, tile.data, 4096, T.ptx.map_shared_rank(bar, 1))
            """

        class tensor:
            @staticmethod
            def g2s_cluster(dim: int, dst_ptr: Expr, mbar: Expr, tensormap_addr: Expr, cta_mask: Expr, cta_group: Literal[1, 2], cache_hint: Literal['', 'evict_normal', 'evict_first', 'evict_last'], *coords: Expr, cache_policy: Expr = None, load_mode: Literal['tile', 'tile_gather4'] = 'tile', mbar_is_shared_addr: bool = False, multicast: bool | None = None, pred: Expr = None) -> Expr:
                """Copy a box to shared memory in the cluster, and count its bytes on ``mbar``.

                It needs sm_90 or later.

                A multicast reaches each CTA of ``cta_mask``. Unless ``multicast`` says otherwise, a constant
                mask of at most one bit means none: the box goes to ``dst_ptr`` alone.

                Examples
                --------
                >>> T.ptx.cp_async.bulk.tensor.g2s_cluster(2, tile.data, bar, tensor_map, 0b11, 1, "", k, row)
                """

            @staticmethod
            def g2s_cta(dim: int, dst_ptr: Expr, mbar: Expr, tensormap_addr: Expr, cta_group: Literal[1, 2], cache_hint: Literal['', 'evict_normal', 'evict_first', 'evict_last'], *coords: Expr, cache_policy: Expr = None, load_mode: Literal['tile', 'tile_gather4'] = 'tile', mbar_is_shared_addr: bool = False, pred: Expr = None) -> Expr:
                """Copy a box to this CTA's shared memory, and count its bytes on ``mbar``.

                It needs sm_90 or later.

                ``load_mode="tile_gather4"`` takes a column and four rows as ``coords``.

                Examples
                --------
                >>> T.ptx.cp_async.bulk.tensor.g2s_cta(2, tile.data, bar, T.address_of(A_map), 1, "", k, row)
                """

            @staticmethod
            def prefetch(dim: int, tensormap_addr: Expr, cache_hint: Literal['', 'evict_normal', 'evict_first', 'evict_last'], *coords: Expr, cache_policy: Expr = None, pred: Expr = None) -> Expr:
                """Bring a box into L2.

                It needs sm_90 or later.

                Examples
                --------
                >>> T.ptx.cp_async.bulk.tensor.prefetch(2, T.address_of(A_map), "", k + 64, row)
                """

            @staticmethod
            def s2g(dim: int, src_ptr: Expr, tensormap_addr: Expr, cache_hint: Literal['', 'evict_normal', 'evict_first', 'evict_last'], *coords: Expr, cache_policy: Expr = None, pred: Expr = None) -> Expr:
                """Copy a box from shared memory to the tensor, as part of this thread's next bulk group.

                It needs sm_90 or later.

                Examples
                --------
                >>> T.ptx.cp_async.bulk.tensor.s2g(2, tile.data, T.address_of(C_map), "", column, row)
                >>> T.ptx.cp_async.bulk.commit_group()
                """

            @staticmethod
            def s2g_reduce(dim: int, src_ptr: Expr, tensormap_addr: Expr, cache_hint: Literal['', 'evict_normal', 'evict_first', 'evict_last'], red_op: Literal['add', 'min', 'max', 'inc', 'dec', 'and', 'or', 'xor'], *coords: Expr, cache_policy: Expr = None, pred: Expr = None) -> Expr:
                """As ``s2g``, but combine each element into the tensor atomically, in the tensor map's dtype.

                It needs sm_90 or later.

                Examples
                --------
                >>> T.ptx.cp_async.bulk.tensor.s2g_reduce(2, tile.data, tensor_map, "", "add", column, row)
                """

        @staticmethod
        def wait_group(n: Expr = 0, read: bool = True) -> Expr:
            """Wait until all but the last ``n`` of this thread's bulk groups have read their sources.

            It needs sm_90 or later.

            With ``read=False``, wait until they have written their destinations too.

            Examples
            --------
            >>> T.ptx.cp_async.bulk.wait_group(0)
            """

    @staticmethod
    def commit_group() -> Expr:
        """Make one group of this thread's copies that are in none yet.

        It needs sm_80 or later.

        Examples
        --------
        >>> T.ptx.cp_async.commit_group()
        """

    @staticmethod
    def legacy(*args: Expr, dtype: str | None = None) -> Expr:
        """``cp_async`` for ``([dtype,] dst_ptr, dst_offset, src_ptr, src_offset, cp_size)``.

        It needs sm_80 or later.

        This is TVM 0.26's spelling. Prefer ``cp_async``.

        The offsets count elements of ``dtype``, or bytes without one.

        Examples
        --------
        >>> T.ptx.cp_async.legacy("float16", tile.data, tid * 8, A.data, tid * 8, 16)
        """

    class mbarrier:
        class arrive:
            """Keep the phase of ``bar`` from completing until this thread's earlier copies are done.

            It needs sm_80 or later.

            With ``noinc``, their completion is one of the arrivals that ``bar`` was initialized with.

            Examples
            --------
            >>> T.ptx.cp_async.mbarrier.arrive(full.ptr_to([stage]))
            """

            def __init__(self, bar: Expr, noinc: bool = False, space: Literal['shared', 'shared::cta'] = 'shared') -> None: ...

            @staticmethod
            def noinc(bar: Expr, space: Literal['shared', 'shared::cta'] = 'shared::cta') -> Expr:
                """Arrive on ``bar`` once this thread's earlier copies are done.

                It needs sm_80 or later.

                This is TVM 0.26's spelling. Prefer ``cp_async.mbarrier.arrive(bar, noinc=True)``.

                Examples
                --------
                >>> T.ptx.cp_async.mbarrier.arrive.noinc(full.ptr_to([stage]))
                """

    @staticmethod
    def wait_group(num: Expr = 0) -> Expr:
        """Wait until at most the last ``num`` of this thread's groups are pending.

        It needs sm_80 or later.

        Examples
        --------
        >>> T.ptx.cp_async.wait_group(STAGES - 2)
        """

def cp_async_bulk_g2s_cluster(dst_ptr: Expr, src_ptr: Expr, num_bytes: Expr, mbarrier_ptr: Expr, *, cache_hint: Literal['', 'evict_normal', 'evict_first', 'evict_last'] = '', cache_policy: Expr = None, multicast: bool = False, cta_mask: Expr = 0, pred: Expr = None) -> Expr:
    """Copy from global memory to the shared memory of a CTA of the cluster.

    It needs sm_90 or later.

    With ``multicast``, each CTA of ``cta_mask`` gets the bytes, and counts them on its mbarrier.

    Examples
    --------
    >>> T.ptx.cp_async_bulk_g2s_cluster(tile.data, A.data, 4096, bar, multicast=True, cta_mask=3)
    """

def cp_async_bulk_g2s_cta(dst_ptr: Expr, src_ptr: Expr, num_bytes: Expr, mbarrier_ptr: Expr, *, cache_hint: Literal['', 'evict_normal', 'evict_first', 'evict_last'] = '', cache_policy: Expr = None, ignore_oob: bool = False, ignore_bytes_left: Expr = 0, ignore_bytes_right: Expr = 0, pred: Expr = None) -> Expr:
    """Copy from global memory to this CTA's shared memory, and count the bytes on an mbarrier.

    It needs sm_90 or later.

    With ``ignore_oob``, up to 15 bytes at each end are not read, and arrive undefined.

    Examples
    --------
    >>> T.ptx.mbarrier.arrive.expect_tx(full.ptr_to([0]), 4096)
    >>> T.ptx.cp_async_bulk_g2s_cta(tile.data, A.ptr_to([row, 0]), 4096, full.ptr_to([0]))
    """

def cp_async_bulk_s2g(dst_ptr: Expr, src_ptr: Expr, num_bytes: Expr, *, cache_hint: Literal['', 'evict_normal', 'evict_first', 'evict_last'] = '', cache_policy: Expr = None, cp_mask: bool = False, byte_mask: Expr = 0, pred: Expr = None) -> Expr:
    """Copy from shared to global memory, as part of this thread's next bulk group.

    It needs sm_90 or later.

    With ``cp_mask``, bit ``i`` of ``byte_mask`` says whether byte ``i`` of every 16 is written.

    Examples
    --------
    >>> T.ptx.cp_async_bulk_s2g(C.ptr_to([row, 0]), tile.data, 4096)
    >>> T.ptx.cp_async.bulk.commit_group()
    """

def cp_async_bulk_s2s_cluster(dst_ptr: Expr, src_ptr: Expr, num_bytes: Expr, mbarrier: Expr, *, pred: Expr = None) -> Expr:
    """Copy from this CTA's shared memory to another's, and count the bytes on an mbarrier there.

    It needs sm_90 or later.

    Examples
    --------
    >>> there = T.ptx.map_shared_rank(inbox.data, 1)
    >>> T.ptx.cp_async_bulk_s2s_cluster(there, tile.data, 4096, T.ptx.map_shared_rank(bar, 1))
    """

def elect_sync() -> Expr:
    """Nonzero in one lane of the warp, all of whose lanes must make the call.

    It needs sm_90 or later.

    Examples
    --------
    >>> if T.ptx.elect_sync():
    ...     T.ptx.mbarrier.arrive(bar.ptr_to([0]))
    """

class fence:
    """Order this thread's memory accesses, as seen within ``scope``.

    It needs sm_70 or later.

    Examples
    --------
    >>> T.ptx.fence("acq_rel", "gpu")
    """

    def __init__(self, sem: Literal['sc', 'acq_rel', 'acquire', 'release'], scope: Literal['cta', 'cluster', 'gpu', 'sys']) -> None: ...

    @staticmethod
    def mbarrier_init() -> Expr:
        """Release this thread's ``mbarrier.init`` calls to the cluster. A barrier must follow.

        It needs sm_90 or later.

        Examples
        --------
        >>> T.ptx.fence.mbarrier_init()
        """

    @staticmethod
    def proxy_alias() -> Expr:
        """Order this thread's accesses to one place through two addresses, such as a multicast one.

        It needs sm_70 or later.

        Examples
        --------
        >>> T.ptx.fence.proxy_alias()
        """

    @staticmethod
    def proxy_async(space: Literal['', 'global', 'shared::cta', 'shared::cluster'] = '') -> Expr:
        """Order this thread's ordinary accesses to ``space`` against those of TMA and the MMA.

        It needs sm_90 or later.

        Examples
        --------
        >>> T.ptx.fence.proxy_async("shared::cta")
        """

    @staticmethod
    def proxy_tensormap(sem: Literal['release', 'acquire'] = 'release', scope: Literal['cta', 'cluster', 'gpu', 'sys'] = 'gpu', addr: Expr = None) -> Expr:
        """Order ordinary writes to a tensor map before TMA's use of it.

        It needs sm_90 or later.

        The writer releases. Each thread that will start a copy then acquires the map at ``addr``.

        Examples
        --------
        >>> T.ptx.fence.proxy_tensormap("release", "gpu")
        >>> T.ptx.fence.proxy_tensormap("acquire", "gpu", maps.ptr_to([cta, 0]))
        """

def ld(addr: Expr, return_type: str, ptx_type: str, *, dst: Expr = None, weak: bool = False, space: Literal['global', 'shared', 'shared::cta', 'shared::cluster'] = 'global', cop: Literal['', 'ca', 'cg', 'cs', 'lu', 'cv'] = '', vec: Literal['', 'v2', 'v4', 'v8'] = '', cache_hint: Literal['', 'evict_normal', 'evict_first', 'evict_last'] = '', cache_policy: Expr = None, l1_evict: str = '', l2_evict: str = '', prefetch_size: str = '') -> Expr:
    """Load what no other thread is writing, with control over the caches.

    Examples
    --------
    >>> x: T.float32 = T.ptx.ld(A.ptr_to([tid]), "float32", "f32", cop="cs")
    """

def ld_acquire(addr: Expr, return_type: str, ptx_type: str, *, scope: Literal['cta', 'cluster', 'gpu', 'sys'] = 'gpu', space: Literal['global', 'shared', 'shared::cta', 'shared::cluster'] = 'global', vec: Literal['', 'v2', 'v4', 'v8'] = '', dst: Expr = None, cache_hint: Literal['', 'evict_normal', 'evict_first', 'evict_last'] = '', cache_policy: Expr = None, l1_evict: str = '', l2_evict: str = '', prefetch_size: str = '') -> Expr:
    """Load, and acquire what the writer released within ``scope``.

    It needs sm_70 or later.

    Examples
    --------
    >>> while T.ptx.ld_acquire(flag.ptr_to([0]), "uint32", "u32") == 0:
    ...     pass
    """

def ld_bypass(dst: Expr, ptr: Expr) -> Expr:
    """Fill the local buffer ``dst`` with volatile loads, which no cache of this SM serves.

    The loads are the widest, up to 16 bytes, that divide the size of ``dst``. ``ptr`` must be
    aligned to that width.

    Examples
    --------
    >>> part = T.alloc_local((8,), "float16")
    >>> T.ptx.ld_bypass(part, peer.ptr_to([tid * 8]))
    """

def ld_global_acquire(res: Expr, addr: Expr) -> Expr:
    """Load an integer of 32 or 64 bits into the local ``res``, and acquire within the GPU.

    It needs sm_70 or later.

    This is TVM 0.26's spelling. Prefer ``ld_acquire``.

    Examples
    --------
    >>> T.ptx.ld_global_acquire(state[0], lock.ptr_to([0]))
    """

def ld_global_nc(addr: Expr, return_type: str, ptx_type: str, *, dst: Expr = None, cop: Literal['', 'ca', 'cg', 'cs'] = '', vec: Literal['', 'v2', 'v4', 'v8'] = '', cache_hint: Literal['', 'evict_normal', 'evict_first', 'evict_last'] = '', cache_policy: Expr = None, l1_evict: str = '', l2_evict: str = '', prefetch_size: str = '') -> Expr:
    """Load what nothing writes while the kernel runs, through the non-coherent cache.

    Examples
    --------
    >>> T.ptx.ld_global_nc(W.ptr_to([tid * 4]), "float32", "f32", vec="v4", dst=part.data)
    """

def ld_mmio(addr: Expr, return_type: str, ptx_type: str, *, sem: Literal['acquire', 'relaxed'] = 'acquire', dst: Expr = None) -> Expr:
    """Load from a device's register, exactly once and past every cache.

    It needs sm_70 or later.

    Examples
    --------
    >>> status: T.uint32 = T.ptx.ld_mmio(register, "uint32", "u32", sem="relaxed")
    """

def ld_relaxed(addr: Expr, return_type: str, ptx_type: str, *, scope: Literal['cta', 'cluster', 'gpu', 'sys'] = 'gpu', space: Literal['global', 'shared', 'shared::cta', 'shared::cluster'] = 'global', vec: Literal['', 'v2', 'v4', 'v8'] = '', dst: Expr = None, cache_hint: Literal['', 'evict_normal', 'evict_first', 'evict_last'] = '', cache_policy: Expr = None, l1_evict: str = '', l2_evict: str = '', prefetch_size: str = '') -> Expr:
    """Load what threads within ``scope`` may be writing. It orders nothing else.

    It needs sm_70 or later.

    Examples
    --------
    >>> seen: T.uint32 = T.ptx.ld_relaxed(flag.ptr_to([0]), "uint32", "u32", scope="sys")
    """

def ld_volatile(addr: Expr, return_type: str, ptx_type: str, *, space: Literal['global', 'shared', 'shared::cta', 'shared::cluster'] = 'global', vec: Literal['', 'v2', 'v4', 'v8'] = '', dst: Expr = None, prefetch_size: str = '') -> Expr:
    """Load as ``ld_relaxed`` does at system scope.

    Examples
    --------
    >>> T.ptx.ld_volatile(peer.ptr_to([tid * 4]), "float32", "f32", vec="v4", dst=part.data)
    """

def ldmatrix(trans: bool, num: Literal[1, 2, 4], dtype: Literal['.b16'], smem_ptr: Expr, *dst_handles: Expr) -> Expr:
    """Load ``num`` matrices, each into the local 32 bits at one of ``dst_handles``.

    It needs sm_75 or later.

    Lanes ``8 * i`` to ``8 * i + 7`` give the rows of matrix ``i`` as ``smem_ptr``.

    Examples
    --------
    >>> T.ptx.ldmatrix(False, 2, ".b16", tile.ptr_to([lane % 16, 0]), a.ptr_to([0]), a.ptr_to([2]))
    """

def map_shared_rank(ptr: Expr, rank: Expr) -> Expr:
    """The generic address of ``ptr``'s place in the shared memory of the cluster's CTA ``rank``.

    It needs sm_90 or later.

    Examples
    --------
    >>> T.ptx.red(T.ptx.map_shared_rank(count.ptr_to([0]), 0), 1, scope="cluster")
    """

class mbarrier:
    class arrive:
        """Arrive once, or ``count`` times, from each calling thread.

        It needs sm_80 or later.

        The default is a release at CTA scope, even on a remote barrier. To publish data to another
        CTA, pass ``sem="release", scope="cluster"``.

        Examples
        --------
        >>> T.ptx.mbarrier.arrive(bar.ptr_to([0]), pred=lane == 0)
        >>> T.ptx.mbarrier.arrive(bar.ptr_to([0]), remote=0, sem="release", scope="cluster")
        """

        def __init__(self, bar: Expr, *, count: Expr = None, sem: Literal['', 'release', 'relaxed'] = '', scope: Literal['cta', 'cluster', ''] = '', space: Literal['shared', 'shared::cta', 'shared::cluster'] | None = None, remote: Expr = None, pred: Expr = None) -> None: ...

        @staticmethod
        def expect_tx(bar: Expr, byte_count: Expr, *, sem: Literal['', 'release', 'relaxed'] = '', scope: Literal['cta', 'cluster', ''] = '', space: Literal['shared', 'shared::cta', 'shared::cluster'] | None = None, remote: Expr = None, pred: Expr = None) -> Expr:
            """Make the phase wait for ``byte_count`` more bytes, then arrive once.

            It needs sm_90 or later.

            Examples
            --------
            >>> T.ptx.mbarrier.arrive.expect_tx(full.ptr_to([stage]), 16384)
            """

        @staticmethod
        def no_complete(bar: Expr, count: Expr, *, space: Literal['shared', 'shared::cta'] = 'shared', pred: Expr = None) -> Expr:
            """Arrive ``count`` times, which must not be enough to complete the phase.

            It needs sm_80 or later.

            Examples
            --------
            >>> T.ptx.mbarrier.arrive.no_complete(bar.ptr_to([0]), 31)
            """

    @staticmethod
    def complete_tx(bar: Expr, tx_count: Expr, *, sem: Literal['relaxed'] = 'relaxed', scope: Literal['cta', 'cluster'] = 'cluster', space: Literal['shared', 'shared::cta', 'shared::cluster'] = 'shared::cluster', remote: Expr = None, pred: Expr = None) -> Expr:
        """Count ``tx_count`` bytes as delivered, as a finished copy would. It publishes no data.

        It needs sm_90 or later.

        Examples
        --------
        >>> T.ptx.mbarrier.complete_tx(full.ptr_to([stage]), 16384)
        """

    @staticmethod
    def expect_tx(bar: Expr, byte_count: Expr, *, sem: Literal['', 'relaxed'] = '', scope: Literal['cta', 'cluster', ''] = '', space: Literal['shared', 'shared::cta', 'shared::cluster'] | None = None, remote: Expr = None, pred: Expr = None) -> Expr:
        """Make the phase wait for ``byte_count`` more bytes, without arriving.

        It needs sm_90 or later.

        Examples
        --------
        >>> T.ptx.mbarrier.expect_tx(full.ptr_to([stage]), 16384)
        """

    @staticmethod
    def init(bar: Expr, thread_count: Expr) -> Expr:
        """Start a barrier whose phases each take ``thread_count`` arrivals.

        It needs sm_80 or later.

        One thread calls it. Other threads need a CTA or cluster barrier before they use it.

        Examples
        --------
        >>> if tid == 0:
        ...     T.ptx.mbarrier.init(bar.ptr_to([0]), 128)
        >>> T.cuda.cta_sync()
        """

    @staticmethod
    def inval(bar: Expr) -> Expr:
        """End a barrier's life, so that its memory may be used again.

        It needs sm_80 or later.

        Examples
        --------
        >>> T.ptx.mbarrier.inval(bar.ptr_to([0]))
        """

    @staticmethod
    def test_wait(dst: Expr, bar: Expr, phase: Expr, *, sem: Literal['', 'acquire', 'relaxed'] = '', scope: Literal['cta', 'cluster', ''] = '') -> Expr:
        """Set ``dst`` to 1 if the phase of parity ``phase`` is complete, else to 0. It never blocks.

        It needs sm_80 or later.

        Examples
        --------
        >>> ready = T.local_scalar("uint32")
        >>> T.ptx.mbarrier.test_wait(ready, bar.ptr_to([0]), 0)
        """

    @staticmethod
    def try_wait(bar: Expr, phase: Expr) -> Expr:
        """Repeat PTX's ``try_wait`` until the phase of parity ``phase`` is complete.

        It needs sm_90 or later.

        This is TVM 0.26's spelling. Prefer ``mbarrier.wait``.

        Examples
        --------
        >>> T.ptx.mbarrier.try_wait(bar.ptr_to([0]), 0)
        """

    @staticmethod
    def try_wait_acquire_cluster(bar: Expr, phase: Expr) -> Expr:
        """As ``try_wait``, and acquire what other CTAs released at cluster scope.

        It needs sm_90 or later.

        This is TVM 0.26's spelling. Prefer ``mbarrier.wait(..., scope="cluster")``.

        Examples
        --------
        >>> T.ptx.mbarrier.try_wait_acquire_cluster(bar.ptr_to([0]), 0)
        """

    @staticmethod
    def try_wait_once(bar: Expr, phase: Expr, ticks: Expr) -> Expr:
        """1 if the phase of parity ``phase`` completes within about ``ticks`` ns, else 0.

        It needs sm_90 or later.

        Examples
        --------
        >>> ready: T.uint32 = T.ptx.mbarrier.try_wait_once(bar.ptr_to([0]), 0, 1000)
        """

    @staticmethod
    def wait(bar: Expr, phase: Expr, pred: Expr = True, *, scope: Literal['cta', 'cluster'] = 'cta') -> Expr:
        """Block until the phase of parity ``phase`` is complete, and acquire within ``scope``.

        It needs sm_80 or later.

        The first phase has parity 0, so a wait on parity 1 passes on a fresh barrier.

        Examples
        --------
        >>> T.ptx.mbarrier.wait(full.ptr_to([stage]), k // STAGES % 2)
        """

def mbarrier_test_wait_parity(barrier: Expr, phase: Expr, *, sem: Literal['', 'acquire', 'relaxed'] = '', scope: Literal['cta', 'cluster', ''] = '', space: Literal['shared', 'shared::cta'] = 'shared::cta') -> Expr:
    """What ``mbarrier.test_wait`` would leave in its ``dst``, as a uint32 expression.

    It needs sm_80 or later.

    This is TVM 0.26's spelling. Prefer ``mbarrier.test_wait``.

    Examples
    --------
    >>> while T.ptx.mbarrier_test_wait_parity(bar.ptr_to([0]), 0) == 0:
    ...     pass
    """

class multimem:
    @staticmethod
    def ld_reduce(dst: Expr, mc_ptr: Expr, *, op: Literal['add', 'min', 'max', 'and', 'or', 'xor'] = 'add', sem: Literal['weak', 'relaxed', 'acquire'] = 'relaxed', scope: Literal['cta', 'cluster', 'gpu', 'sys'] | None = None, acc: str | None = None) -> Expr:
        """Load every GPU's copy, and leave their reduction in the local buffer ``dst``.

        It needs sm_90 or later.

        The dtype and length of ``dst`` pick the form. Halves add in ``"f32"`` and fp8 in ``"f16"``,
        unless ``acc`` names the element's own type. ``scope`` defaults to ``"sys"``.

        Examples
        --------
        >>> total = T.alloc_local((8,), "bfloat16")
        >>> T.ptx.multimem.ld_reduce(total, mc.ptr_to([tid * 8]))
        """

    @staticmethod
    def red(mc_ptr: Expr, value: Expr, *, op: Literal['add', 'min', 'max', 'and', 'or', 'xor'] = 'add', sem: Literal['relaxed', 'release'] = 'relaxed', scope: Literal['cta', 'cluster', 'gpu', 'sys'] = 'sys', pred: Expr = None) -> Expr:
        """Combine ``value``, a scalar or a local buffer, into every GPU's copy atomically.

        It needs sm_90 or later.

        Examples
        --------
        >>> T.ptx.multimem.red(mc_flag.ptr_to([0]), 1, sem="release", pred=tid == 0)
        """

    @staticmethod
    def st(mc_ptr: Expr, src: Expr, *, sem: Literal['weak', 'relaxed', 'release'] = 'relaxed', scope: Literal['cta', 'cluster', 'gpu', 'sys'] | None = None, pred: Expr = None) -> Expr:
        """Store ``src``, 4, 8 or 16 bytes of any dtype, in every GPU's copy.

        It needs sm_90 or later.

        ``scope`` defaults to ``"sys"``.

        Examples
        --------
        >>> T.ptx.multimem.st(mc.ptr_to([tid * 8]), total)
        """

def prefetch_tensormap(tensormap_addr: Expr, space: Literal['', 'const', 'param'] = '') -> Expr:
    """Fetch a tensor map ahead of the first copy that uses it.

    It needs sm_90 or later.

    ``tensormap_addr`` is a generic address, which serves for whichever ``space`` the map is in.

    Examples
    --------
    >>> T.ptx.prefetch_tensormap(T.address_of(A_map))
    """

def red(ptr: Expr, value: Expr, *, op: Literal['add', 'min', 'max', 'and', 'or', 'xor', 'inc', 'dec'] = 'add', sem: Literal['relaxed', 'release'] = 'relaxed', scope: Literal['cta', 'cluster', 'gpu', 'sys'] = 'gpu', pred: Expr = None) -> Expr:
    """Combine ``value`` into memory atomically, and return nothing.

    It needs sm_70 or later.

    ``value`` is a scalar or, for a vector form, a local buffer, a slice or a tuple. A vector is
    atomic in each element.

    Examples
    --------
    >>> T.ptx.red(total.ptr_to([0]), x)
    >>> T.ptx.red(flag.ptr_to([0]), 1, sem="release", scope="sys", pred=lane == 0)
    """

def red_scalar(address: Expr, value: Expr, *, sem: Literal['', 'relaxed', 'release'] = '', scope: Literal['cta', 'cluster', 'gpu', 'sys', ''] = '', space: Literal['global', 'shared', 'shared::cta', 'shared::cluster'] = 'global', op: Literal['add', 'min', 'max', 'and', 'or', 'xor', 'inc', 'dec'], ptx_type: str, cache_hint: Literal['', 'evict_normal', 'evict_first', 'evict_last'] = '', cache_policy: Expr = None) -> Expr:
    """``T.ptx.red`` with its PTX type spelled out. It defaults to relaxed, within the GPU.

    It needs sm_70 or later.

    This is TVM 0.26's spelling. Prefer ``red``.

    Examples
    --------
    >>> T.ptx.red_scalar(count.ptr_to([0]), 1, sem="release", op="add", ptx_type="u32")
    """

class semaphore:
    @staticmethod
    def acquire(dst: Expr, ptr: Expr, *, scope: Literal['cta', 'cluster', 'gpu', 'sys'] = 'gpu', group: Literal['thread', 'warp', 'cta'] | tuple[Expr, Expr] = 'cta') -> Expr:
        """Load the semaphore once, with acquire ordering, into ``dst`` of every thread of ``group``.

        It needs sm_70 or later.

        Examples
        --------
        >>> turn = T.local_scalar("int32")
        >>> T.ptx.semaphore.acquire(turn, sem.ptr_to([0]))
        """

    @staticmethod
    def release(ptr: Expr, value: Expr, *, scope: Literal['cta', 'cluster', 'gpu', 'sys'] = 'gpu', group: Literal['thread', 'warp', 'cta'] | tuple[Expr, Expr] = 'cta') -> Expr:
        """Synchronize ``group``, then set the semaphore to ``value``, publishing the group's writes.

        It needs sm_70 or later.

        Examples
        --------
        >>> T.ptx.semaphore.release(sem.ptr_to([0]), cta + 1)
        """

    @staticmethod
    def signal(ptr: Expr, count: Expr = 1, *, scope: Literal['cta', 'cluster', 'gpu', 'sys'] = 'gpu', group: Literal['thread', 'warp', 'cta'] | tuple[Expr, Expr] = 'cta') -> Expr:
        """Synchronize ``group``, then add ``count`` once, publishing the group's writes.

        It needs sm_70 or later.

        Examples
        --------
        >>> T.ptx.semaphore.signal(arrived.ptr_to([0]))
        """

    @staticmethod
    def wait(ptr: Expr, value: Expr, *, cmp: Literal['eq', 'ge'] = 'eq', scope: Literal['cta', 'cluster', 'gpu', 'sys'] = 'gpu', group: Literal['thread', 'warp', 'cta'] | tuple[Expr, Expr] = 'cta') -> Expr:
        """Block ``group`` until the semaphore equals ``value``, or with ``cmp="ge"`` has reached it.

        It needs sm_70 or later.

        ``"ge"`` compares modulo the word's range, so it holds across a wrap. One thread polls with
        relaxed loads and closes with one acquire load.

        Examples
        --------
        >>> T.ptx.semaphore.wait(sem.ptr_to([0]), cta)
        """

    @staticmethod
    def wait_and_reset(ptr: Expr, expected: Expr, reset: Expr = 0, *, sem: Literal['acquire', 'relaxed'] = 'acquire', scope: Literal['cta', 'cluster', 'gpu', 'sys'] = 'gpu', group: Literal['thread', 'warp', 'cta'] | tuple[Expr, Expr] = 'cta') -> Expr:
        """Block ``group`` until it swaps ``expected`` in the semaphore for ``reset``.

        It needs sm_70 or later.

        With ``sem="relaxed"`` the wait orders nothing, so it must not guard data.

        Examples
        --------
        >>> T.ptx.semaphore.wait_and_reset(arrived.ptr_to([0]), n_producers)
        """

def setmaxnreg(inc: bool, reg_count: int) -> Expr:
    """Raise, or if not ``inc`` lower, each thread's registers to ``reg_count``.

    It needs sm_90a or sm_100a or sm_100f or sm_110a or sm_110f or sm_120a or sm_120f.

    A whole warpgroup calls it. Raising blocks until others have given up enough. The kernel is
    compiled for one block on an SM, unless it sets its own launch bounds or register limit.

    Examples
    --------
    >>> T.ptx.setmaxnreg(False, 40)
    """

def st(address: Expr, *values: Expr, src: Expr = None, weak: bool = False, space: Literal['global', 'shared', 'shared::cta', 'shared::cluster'] = 'shared', cop: Literal['', 'wb', 'cg', 'cs', 'wt'] = '', vec: Literal['', 'v2', 'v4', 'v8'] = '', ptx_type: str, cache_hint: Literal['', 'evict_normal', 'evict_first', 'evict_last'] = '', cache_policy: Expr = None, l1_evict: str = '', l2_evict: str = '') -> Expr:
    """Store what no other thread is using, with control over the caches.

    Examples
    --------
    >>> T.ptx.st(C.ptr_to([tid]), x, ptx_type="f32", space="global", cop="cs")
    """

def st_bulk(ptr: Expr, num_bytes: Expr, *, weak: bool = False, space: Literal['', 'shared::cta'] = 'shared::cta') -> Expr:
    """Fill ``num_bytes`` of this CTA's shared memory, a multiple of 8, with zeros.

    It needs sm_100 or later.

    Examples
    --------
    >>> T.ptx.st_bulk(tile.data, 4096)
    """

def st_mmio(address: Expr, value: Expr, *, sem: Literal['release', 'relaxed'] = 'release', ptx_type: str) -> Expr:
    """Store to a device's register, exactly once.

    It needs sm_70 or later.

    Examples
    --------
    >>> T.ptx.st_mmio(doorbell, 1, sem="relaxed", ptx_type="u32")
    """

def st_relaxed(address: Expr, *values: Expr, src: Expr = None, scope: Literal['cta', 'cluster', 'gpu', 'sys'] = 'gpu', space: Literal['global', 'shared', 'shared::cta', 'shared::cluster'] = 'global', vec: Literal['', 'v2', 'v4', 'v8'] = '', ptx_type: str, cache_hint: Literal['', 'evict_normal', 'evict_first', 'evict_last'] = '', cache_policy: Expr = None, l1_evict: str = '', l2_evict: str = '') -> Expr:
    """Store what threads within ``scope`` may be reading. It orders nothing else.

    It needs sm_70 or later.

    Examples
    --------
    >>> T.ptx.st_relaxed(flag.ptr_to([0]), 0, ptx_type="u32", scope="sys")
    """

def st_release(address: Expr, *values: Expr, src: Expr = None, scope: Literal['cta', 'cluster', 'gpu', 'sys'] = 'gpu', space: Literal['global', 'shared', 'shared::cta', 'shared::cluster'] = 'global', vec: Literal['', 'v2', 'v4', 'v8'] = '', ptx_type: str, cache_hint: Literal['', 'evict_normal', 'evict_first', 'evict_last'] = '', cache_policy: Expr = None, l1_evict: str = '', l2_evict: str = '') -> Expr:
    """Store, and release this thread's earlier accesses within ``scope``.

    It needs sm_70 or later.

    Examples
    --------
    >>> T.ptx.st_release(flag.ptr_to([0]), 1, ptx_type="u32")
    """

def st_volatile(address: Expr, *values: Expr, src: Expr = None, space: Literal['global', 'shared', 'shared::cta', 'shared::cluster'] = 'global', vec: Literal['', 'v2', 'v4', 'v8'] = '', ptx_type: str) -> Expr:
    """Store as ``st_relaxed`` does at system scope.

    Examples
    --------
    >>> T.ptx.st_volatile(peer.ptr_to([tid * 4]), src=part.data, vec="v4", ptx_type="f32")
    """

def stmatrix(trans: bool, num: Literal[1, 2, 4], dtype: Literal['.b16', '.b8'], smem_ptr: Expr, *src_handles: Expr, shape: Literal['m8n8', 'm16n8'] = 'm8n8', space: Literal['shared', 'shared::cta'] = 'shared') -> Expr:
    """Store what ``ldmatrix`` would load. Bytes go as ``shape="m16n8"``, and transposed.

    It needs sm_90 or later.

    Examples
    --------
    >>> T.ptx.stmatrix(False, 1, ".b16", tile.ptr_to([lane % 8, 0]), c.ptr_to([0]))
    """

class tcgen05:
    @staticmethod
    def alloc(dst_ptr: Expr, n_cols: Expr, cta_group: Literal[1, 2] = 1) -> Expr:
        """Block until ``n_cols`` columns are free, and write their address to shared ``dst_ptr``.

        It needs sm_100a or sm_103a or sm_110a or sm_100f or sm_110f.

        One whole warp calls it. Other warps need a barrier before they read the address.

        Examples
        --------
        >>> base = T.shared_scalar("uint32")
        >>> if warp == 0:
        ...     T.ptx.tcgen05.alloc(T.address_of(base), n_cols=128)
        """

    @staticmethod
    def commit(bar: Expr, cta_group: Literal[1, 2] = 1, cta_mask: Expr = 0, *, pred: Expr = None) -> Expr:
        """Arrive once on ``bar`` when this thread's earlier ``mma``, ``cp`` and ``shift`` are done.

        It needs sm_100a or sm_103a or sm_110a or sm_100f or sm_110f.

        A nonzero ``cta_mask`` arrives at the same place in each CTA of the cluster whose bit is set.

        Examples
        --------
        >>> T.ptx.tcgen05.commit(done.ptr_to([0]), cta_group=2, cta_mask=0b11)
        """

    @staticmethod
    def cp(taddr: Expr, src_desc: Expr, *, shape: Literal['128x256b', '128x128b', '4x256b', '64x128b', '32x128b'], cta_group: Literal[1, 2] = 1, multicast: Literal['', 'warpx2::02_13', 'warpx2::01_23', 'warpx4'] = '', decompress: Literal['', 'b8x16.b4x16_p64', 'b8x16.b6x16_p32'] = '', row: Expr = 0, col: Expr = 0) -> Expr:
        """Start a copy from the shared tile that ``src_desc`` describes. One thread calls it.

        It needs sm_100a or sm_103a or sm_110a or sm_100f or sm_110f.

        ``commit`` reports its end. Shapes of 64 and 32 rows need a ``multicast`` to fill all lanes.

        Examples
        --------
        >>> T.ptx.tcgen05.cp(base, desc[0], shape="128x256b", col=8)
        """

    @staticmethod
    def dealloc(taddr: Expr, n_cols: Expr, cta_group: Literal[1, 2] = 1) -> Expr:
        """Free an allocation. One whole warp calls it, after every access to it is over.

        It needs sm_100a or sm_103a or sm_110a or sm_100f or sm_110f.

        Examples
        --------
        >>> if warp == 0:
        ...     T.ptx.tcgen05.dealloc(base, n_cols=128)
        """

    @staticmethod
    def encode_instr_descriptor(desc: Expr, *, d_dtype: str, a_dtype: str, b_dtype: str, M: int, N: int, K: int, trans_a: bool, trans_b: bool, n_cta_groups: Literal[1, 2] = 1, neg_a: bool = False, neg_b: bool = False, sat_d: bool = False, is_sparse: bool = False, weight_stationary: bool = False) -> Expr:
        """Write to ``desc``, a uint32, the descriptor of one ``M`` x ``N`` x ``K`` MMA.

        ``trans_a`` and ``trans_b`` mark an operand as MN-major. ``weight_stationary`` checks the
        shape for that form of ``mma``, and changes no bit.

        Examples
        --------
        >>> T.ptx.tcgen05.encode_instr_descriptor(
        ...     idesc.data, d_dtype="float32", a_dtype="float16", b_dtype="float16",
        ...     M=128, N=128, K=16, trans_a=False, trans_b=False,
        ... )
        """

    @staticmethod
    def encode_instr_descriptor_block_scaled(desc: Expr, *, d_dtype: str, a_dtype: str, b_dtype: str, sfa_dtype: str, sfb_dtype: str, sfa_tmem_addr: Expr, sfb_tmem_addr: Expr, M: int, N: int, K: int, trans_a: bool, trans_b: bool, n_cta_groups: Literal[1, 2] = 1, neg_a: bool = False, neg_b: bool = False, is_sparse: bool = False) -> Expr:
        """Write to ``desc``, a uint32, the descriptor of one block-scaled MMA.

        It selects the first scale in each word at the two addresses, which the descriptor does not
        otherwise hold. ``T.cuda.runtime_instr_desc`` selects another.

        Examples
        --------
        >>> T.ptx.tcgen05.encode_instr_descriptor_block_scaled(
        ...     idesc.data, d_dtype="float32", a_dtype="float8_e4m3fn", b_dtype="float8_e4m3fn",
        ...     sfa_dtype="float8_e8m0fnu", sfb_dtype="float8_e8m0fnu", sfa_tmem_addr=sfa,
        ...     sfb_tmem_addr=sfb, M=128, N=128, K=32, trans_a=False, trans_b=False,
        ... )
        """

    @staticmethod
    def encode_matrix_descriptor(desc: Expr, addr: Expr, ldo: Expr = None, sdo: Expr = None, swizzle: Expr = None, *, trans: bool = False) -> Expr:
        """Write to ``desc``, a uint64, the descriptor of the shared-memory tile at ``addr``.

        The layout of the tile's buffer gives the other fields, for an MN-major tile if ``trans``.
        Given by hand, ``ldo`` and ``sdo`` are the leading and stride offsets in units of 16 bytes, and
        ``swizzle`` is 0 for none, 1, 2 or 3 for 32, 64 or 128 bytes, or 4 for 128 in atoms of 32.

        Examples
        --------
        >>> desc = T.alloc_local((1,), "uint64")
        >>> T.ptx.tcgen05.encode_matrix_descriptor(desc.data, A.ptr_to([0, 0]))
        """

    class fence:
        @staticmethod
        def after_thread_sync() -> Expr:
            """Order this thread's later tcgen05 work after its last barrier or wait.

            It needs sm_100a or sm_103a or sm_110a or sm_100f or sm_110f.

            Examples
            --------
            >>> T.ptx.mbarrier.wait(done.ptr_to([0]), 0)
            >>> T.ptx.tcgen05.fence.after_thread_sync()
            """

        @staticmethod
        def before_thread_sync() -> Expr:
            """Order this thread's earlier tcgen05 work before its next barrier or arrival.

            It needs sm_100a or sm_103a or sm_110a or sm_100f or sm_110f.

            Examples
            --------
            >>> T.ptx.tcgen05.fence.before_thread_sync()
            >>> T.cuda.cta_sync()
            """

    @staticmethod
    def ld(src_addr: Expr, *regs: Expr, shape: Literal['32x32b', '16x32bx2', '16x64b', '16x128b', '16x256b'], num: int, row: Expr = 0, col: Expr = 0, pack: bool = False) -> Expr:
        """Start a load of ``num`` repeats of ``shape``, ``row`` lanes and ``col`` columns in.

        It needs sm_100a or sm_103a or sm_110a or sm_100f or sm_110f.

        A whole warp calls it, on its own quarter of the lanes. ``regs`` are local elements, slices
        or buffers. ``pack`` takes the low 16 bits of two columns into each register.

        Examples
        --------
        >>> T.ptx.tcgen05.ld(base, acc[0:32], shape="32x32b", num=32, row=warp * 32)
        >>> T.ptx.tcgen05.wait.ld()
        """

    class mma:
        """Start ``D = A B + D / 2**scale_input_d``, or ``D = A B`` if ``enable_input_d`` is false.

        It needs sm_100a or sm_103a or sm_110a or sm_100f or sm_110f.

        ``a_operand`` is a matrix descriptor or, with ``use_a_tmem``, a tensor memory address. Each
        bit of ``disable_output_lane``, 4 words for each CTA, leaves one lane of D as it is.

        Examples
        --------
        >>> T.ptx.tcgen05.mma(
        ...     base, a_desc[0], b_desc[0], idesc[0], d_dtype="float32", a_dtype="float16",
        ...     b_dtype="float16", use_a_tmem=False, cta_group=1, enable_input_d=k > 0,
        ... )
        """

        def __init__(self, d_tmem_addr: Expr, a_operand: Expr, b_desc: Expr, i_desc: Expr, *disable_output_lane: Expr, d_dtype: str, a_dtype: str, b_dtype: str, use_a_tmem: bool, cta_group: Literal[1, 2], enable_input_d: Expr = 1, scale_input_d: int = 0, weight_stationary: bool = False, pred: Expr = None) -> None: ...

        @staticmethod
        def block_scale(d_tmem_addr: Expr, a_operand: Expr, b_desc: Expr, sfa_tmem_addr: Expr, sfb_tmem_addr: Expr, i_desc: Expr, *, d_dtype: str, a_dtype: str, b_dtype: str, sfa_dtype: str, sfb_dtype: str, use_a_tmem: bool, cta_group: Literal[1, 2], enable_input_d: Expr = 1) -> Expr:
            """As ``mma``, with each block of A and of B multiplied by a scale in tensor memory.

            It needs sm_100a or sm_103a or sm_110a or sm_100f or sm_110f.

            ``float8_e8m0fnu`` scales cover 32 elements. ``float8_e4m3fn`` scales cover 16, of fp4 only.

            Examples
            --------
            >>> T.ptx.tcgen05.mma.block_scale(
            ...     base, a_desc[0], b_desc[0], sfa, sfb, idesc[0], d_dtype="float32",
            ...     a_dtype="float4_e2m1fn", b_dtype="float4_e2m1fn", sfa_dtype="float8_e4m3fn",
            ...     sfb_dtype="float8_e4m3fn", use_a_tmem=False, cta_group=1,
            ... )
            """

        class sp:
            """As ``mma``, with A holding half of its elements. ``sp_tmem_addr`` says which.

            It needs sm_100a or sm_103a or sm_110a or sm_100f or sm_110f.

            Examples
            --------
            >>> T.ptx.tcgen05.mma.sp(
            ...     base, a_desc[0], b_desc[0], meta, idesc[0], d_dtype="float32", a_dtype="float16",
            ...     b_dtype="float16", use_a_tmem=False, cta_group=1,
            ... )
            """

            def __init__(self, d_tmem_addr: Expr, a_operand: Expr, b_desc: Expr, sp_tmem_addr: Expr, i_desc: Expr, *disable_output_lane: Expr, d_dtype: str, a_dtype: str, b_dtype: str, use_a_tmem: bool, cta_group: Literal[1, 2], enable_input_d: Expr = 1, scale_input_d: int = 0) -> None: ...

            @staticmethod
            def block_scale(d_tmem_addr: Expr, a_operand: Expr, b_desc: Expr, sfa_tmem_addr: Expr, sfb_tmem_addr: Expr, sp_tmem_addr: Expr, i_desc: Expr, *, d_dtype: str, a_dtype: str, b_dtype: str, sfa_dtype: str, sfb_dtype: str, use_a_tmem: bool, cta_group: Literal[1, 2], enable_input_d: Expr = 1) -> Expr:
                """As ``mma.block_scale``, with A sparse as in ``mma.sp``.

                It needs sm_100a or sm_103a or sm_110a or sm_100f or sm_110f.

                Examples
                --------
                >>> T.ptx.tcgen05.mma.sp.block_scale(
                ...     base, a_desc[0], b_desc[0], sfa, sfb, meta, idesc[0], d_dtype="float32",
                ...     a_dtype="float8_e5m2", b_dtype="float8_e5m2", sfa_dtype="float8_e8m0fnu",
                ...     sfb_dtype="float8_e8m0fnu", use_a_tmem=False, cta_group=1,
                ... )
                """

    @staticmethod
    def relinquish_alloc_permit(cta_group: Literal[1, 2] = 1) -> Expr:
        """Promise that this CTA allocates no more. One whole warp calls it.

        It needs sm_100a or sm_103a or sm_110a or sm_100f or sm_110f.

        Examples
        --------
        >>> T.ptx.tcgen05.relinquish_alloc_permit()
        """

    @staticmethod
    def shift(taddr: Expr, cta_group: Literal[1, 2] = 1) -> Expr:
        """Start moving the rows at ``taddr`` down by one. One thread calls it.

        It needs sm_100a or sm_103a or sm_110a.

        Examples
        --------
        >>> T.ptx.tcgen05.shift(base)
        """

    @staticmethod
    def st(dst_addr: Expr, *regs: Expr, shape: Literal['32x32b', '16x32bx2', '16x64b', '16x128b', '16x256b'], num: int, row: Expr = 0, col: Expr = 0, unpack: bool = False) -> Expr:
        """Start a store. It mirrors ``ld``, and ``unpack`` spreads each register over two columns.

        It needs sm_100a or sm_103a or sm_110a or sm_100f or sm_110f.

        Examples
        --------
        >>> T.ptx.tcgen05.st(base, acc[0], acc[1], shape="32x32b", num=2, row=warp * 32)
        >>> T.ptx.tcgen05.wait.st()
        """

    class wait:
        @staticmethod
        def ld() -> Expr:
            """Block the warp until its earlier ``tcgen05.ld`` calls are done.

            It needs sm_100a or sm_103a or sm_110a or sm_100f or sm_110f.

            Examples
            --------
            >>> T.ptx.tcgen05.wait.ld()
            """

        @staticmethod
        def st() -> Expr:
            """Block the warp until its earlier ``tcgen05.st`` calls are done.

            It needs sm_100a or sm_103a or sm_110a or sm_100f or sm_110f.

            Examples
            --------
            >>> T.ptx.tcgen05.wait.st()
            """

class wgmma:
    @staticmethod
    def commit_group() -> Expr:
        """Make one group of the warpgroup's MMAs that are in none yet.

        It needs sm_90a.

        Examples
        --------
        >>> T.ptx.wgmma.commit_group()
        """

    @staticmethod
    def encode_matrix_descriptor(desc: Expr, addr: Expr, ldo: Expr = None, sdo: Expr = None, swizzle: Expr = None, *, trans: bool = False) -> Expr:
        """Write to ``desc``, a uint64, the descriptor of the shared-memory tile at ``addr``.

        The layout of the tile's buffer gives the other fields, for an MN-major tile if ``trans``.
        Given by hand, ``ldo`` and ``sdo`` are the leading and stride offsets in units of 16 bytes, and
        ``swizzle`` is 0 for none, or 1, 2 or 3 for 32, 64 or 128 bytes.

        Examples
        --------
        >>> T.ptx.wgmma.encode_matrix_descriptor(T.address_of(a), A.ptr_to([stage, 0, 16]))
        """

    @staticmethod
    def fence() -> Expr:
        """Order earlier accesses to registers before the MMAs that follow. The first needs it too.

        It needs sm_90a.

        Examples
        --------
        >>> T.ptx.wgmma.fence()
        """

    class mma_async:
        @staticmethod
        def rs(descB: Expr, *reg_list: Expr, M: Literal[64], N: int, K: int, in_dtype: str, out_dtype: str, transA: bool, transB: bool, scaleA: float, scaleB: float, scaleD: Expr) -> Expr:
            """As ``ss``, with A in registers: ``reg_list`` is its four registers, then the accumulators.

            It needs sm_90a.

            Examples
            --------
            >>> T.ptx.wgmma.mma_async.rs(
            ...     b, fragment, acc, M=64, N=128, K=16, in_dtype="float16", out_dtype="float32",
            ...     transA=False, transB=False, scaleA=1, scaleB=1, scaleD=True,
            ... )
            """

        @staticmethod
        def ss(descA: Expr, descB: Expr, *accums: Expr, M: Literal[64], N: int, K: int, in_dtype: str, out_dtype: str, transA: bool, transB: bool, scaleA: float, scaleB: float, scaleD: Expr) -> Expr:
            """Start ``D = A @ B.T``, plus ``D`` if ``scaleD``, with A and B in shared memory.

            It needs sm_90a.

            ``accums`` are this thread's ``N / 2`` elements of D: a local buffer, slices or elements.
            ``transA`` and ``transB`` mark an operand as MN-major. ``scaleA`` and ``scaleB`` are 1 or -1.

            Examples
            --------
            >>> T.ptx.wgmma.fence()
            >>> T.ptx.wgmma.mma_async.ss(
            ...     a, b, acc, M=64, N=128, K=16, in_dtype="float16", out_dtype="float32",
            ...     transA=False, transB=False, scaleA=1, scaleB=1, scaleD=k > 0,
            ... )
            >>> T.ptx.wgmma.commit_group()
            >>> T.ptx.wgmma.wait_group(0)
            """

    @staticmethod
    def noop_barrier(reg: Expr) -> Expr:
        """Keep the compiler from moving an access to ``reg``, an element or a local buffer, past here.

        It is no instruction.

        Examples
        --------
        >>> T.ptx.wgmma.noop_barrier(acc)
        """

    @staticmethod
    def wait_group(n: int) -> Expr:
        """Wait until at most the last ``n`` groups are pending.

        It needs sm_90a.

        Examples
        --------
        >>> T.ptx.wgmma.wait_group(0)
        """
