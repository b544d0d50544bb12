"""Global memory is an input of a kernel only where the function cannot have written it."""

import pytest
from tvm.script import tirx as T

from support.checking import alloc, dealloc, expect

SET = "__device__ void set(int* p) { *p = 1; }"
SET_BY_REFERENCE = "__device__ void set(int& p) { p = 1; }"


def store(buffer, index=0):
    T.buffer_store(buffer, T.Cast(buffer.dtype, 1), [index])


def at(pointer):
    return T.decl_buffer((1,), "int32", data=pointer, scope="global")


def bulk_store(target, tile):
    T.evaluate(T.ptx["cp.async.bulk.global.shared::cta.bulk_group"](target, tile.data, 16))
    T.evaluate(T.ptx["cp.async.bulk.commit_group"]())
    return T.ptx["cp.async.bulk.wait_group"](0)


def tensor_store(tensor_map, tile):
    opcode = "cp.async.bulk.tensor.1d.global.shared::cta.bulk_group"
    T.evaluate(T.ptx[opcode](T.address_of(tensor_map), 0, tile.data))
    T.evaluate(T.ptx["cp.async.bulk.commit_group"]())
    return T.ptx["cp.async.bulk.wait_group"](0)


# Each writes the first element of `b`, whose tensor map is `m`. `s` is a tile in shared memory.
DIRECT = {
    "store": lambda b, m, s: store(b),
    "computed index": lambda b, m, s: store(b, T.cuda.thread_rank()),
    "view": lambda b, m, s: store(b.view("uint8")),
    "declared on a pointer": lambda b, m, s: store(at(b.ptr_to([0]))),
    "bound pointer": lambda b, m, s: T.ptx["st.b32"](T.Bind(b.ptr_to([0])), T.uint32(1)),
    "st": lambda b, m, s: T.ptx["st.global.b32"](b.ptr_to([0]), T.uint32(1)),
    "red": lambda b, m, s: T.ptx.red(b.ptr_to([0]), 1),
    "semaphore": lambda b, m, s: T.ptx.semaphore.release(b, 1, group="thread"),
    "atomic_add": lambda b, m, s: T.cuda.atomic_add(b.ptr_to([0]), 1),
    "atomic_cas": lambda b, m, s: T.cuda.atomic_cas(b.ptr_to([0]), 0, 1),
    "bulk copy": lambda b, m, s: bulk_store(b.data, s),
    "tensor copy": lambda b, m, s: tensor_store(m, s),
    "tile copy": lambda b, m, s: T.tile.copy(b[0:4], s[0:4]),
    "reference": lambda b, m, s: T.cuda.func_call("set", b[0], source_code=SET_BY_REFERENCE),
}
# These may reach another buffer than `b`.
INDIRECT = {
    "inline CUDA": lambda b, m, s: T.cuda.func_call("set", b.data, source_code=SET),
    "multicast": lambda b, m, s: T.ptx.multimem.st(b, 1),
    "loaded pointer": lambda b, m, s: store(at(T.reinterpret("handle", b.view("uint64")[0]))),
}


def freed_if_set(write, *, to_flag=True, form="if", late=False):
    def run(flag, other, maps, tile):
        result = write(flag if to_flag else other, maps[to_flag], tile)
        if hasattr(result, "op") and hasattr(result, "ty"):
            T.evaluate(result)

    @T.prim_func
    def kernel(flag: T.Buffer((4,), "int32"), other: T.Buffer((4,), "int32")):
        flag_map: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        other_map: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        T.call_packed("runtime.cuTensorMapEncodeTiled", flag_map, "int32", 1, flag.data, 4, 4, 1)
        T.call_packed("runtime.cuTensorMapEncodeTiled", other_map, "int32", 1, other.data, 4, 4, 1)
        T.device_entry()
        cta = T.cta_id([2])
        tid = T.thread_id([32])
        slot = T.shared_scalar("uint32")
        tile = T.alloc_shared((4,), "int32")
        T.evaluate(alloc(slot))
        if not late and tid == 0:
            run(flag, other, (other_map, flag_map), tile)
        T.cuda.cta_sync()
        if form == "if":
            if flag[0] == 1:
                T.evaluate(dealloc(slot))
        if form == "return":
            if flag[0] != 1:
                return 0
            T.evaluate(dealloc(slot))
        if form == "free and return":
            if flag[0] == 1:
                T.evaluate(dealloc(slot))
                return 0
        if form == "loop":
            for _ in range(flag[0]):
                T.evaluate(dealloc(slot))
        if form == "index":
            if other[flag[0]] == 1:
                T.evaluate(dealloc(slot))
        if late and cta == 0:
            run(flag, other, (other_map, flag_map), tile)

    return kernel


@pytest.mark.parametrize("way", DIRECT)
def test_a_write_of_any_kind_takes_its_own_buffer_from_the_inputs_and_no_other(way):
    expect(freed_if_set(DIRECT[way]), None)
    expect(freed_if_set(DIRECT[way], to_flag=False), "tmem-leak", "an element of flag is 0")


@pytest.mark.parametrize("way", INDIRECT)
def test_a_write_that_may_land_anywhere_leaves_no_buffer_an_input(way):
    expect(freed_if_set(INDIRECT[way], to_flag=False), None)


@pytest.mark.parametrize("form", ["return", "free and return", "loop", "index"])
def test_no_form_of_test_on_a_written_word_is_taken_to_go_both_ways(form):
    expect(freed_if_set(DIRECT["store"], form=form), None)


def test_another_cta_may_be_further_on_in_the_text():
    expect(freed_if_set(DIRECT["store"], late=True), None)


@pytest.mark.parametrize(
    "access",
    [
        lambda b, m, s: store(b, 1),
        lambda b, m, s: T.ptx["ld.acquire.gpu.global.s32"](T.alloc_local((1,), "int32")[0], b.data),
        lambda b, m, s: T.tile.copy(s[0:4], b[0:4]),
        lambda b, m, s: T.cuda.func_call("set", s.data, source_code=SET),
    ],
)
def test_a_read_or_a_write_elsewhere_leaves_the_word_an_input(access):
    expect(freed_if_set(access), "tmem-leak", "an element of flag is 0")


def test_a_fault_that_needs_only_its_own_line_to_run_is_still_reported():
    @T.prim_func
    def kernel(flag: T.Buffer((1,), "int32")):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([32])
        slot = T.shared_scalar("uint32")
        flag[0] = flag[0] + 1
        if flag[0] == 1:
            T.evaluate(alloc(slot))

    expect(kernel, "tmem-leak")


@pytest.mark.parametrize("frees", [True, False])
def test_a_shared_word_may_change_between_two_tests(frees):
    @T.prim_func
    def kernel():
        T.device_entry()
        T.cta_id([1])
        T.thread_id([32])
        slot = T.shared_scalar("uint32")
        held = T.shared_scalar("int32")
        held = 0
        T.cuda.cta_sync()
        if held == 0:
            T.ptx.tcgen05.alloc(T.address_of(slot), n_cols=32)
            T.cuda.cta_sync()
            held = 1
        T.cuda.cta_sync()
        if frees and held != 0:
            T.ptx.tcgen05.dealloc(slot, n_cols=32)

    expect(kernel, None if frees else "tmem-leak")
