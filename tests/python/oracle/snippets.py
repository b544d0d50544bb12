"""Random kernels as PTX text, aimed at the search's reductions. The reference cannot read them."""

import random

from support.snippet import only, source, wait

KEEP = "mad.lo.u32 %result, %result, 7, %r0;"


def until(poll, comparison):
    return f"{{ again: {poll} setp.{comparison} @!%p0 bra again; }}"


def memory_statement(rng):
    word, value = f"[%memory+{rng.choice([0, 0, 4])}]", rng.randint(1, 2)
    load = f"ld.{rng.choice(['relaxed', 'acquire'])}.gpu.u32 %r0, {word};"
    test = f"{rng.choice(['eq', 'ge', 'ge', 'ne', 'le'])}.u32 %p0, %r0, {value};"
    either = "ld.relaxed.gpu.u32 %r0, [%memory]; ld.relaxed.gpu.u32 %r1, [%memory+4];"
    logic = rng.choice(["or", "and"])
    both = f"ne.u32 %p0, %r0, 0; setp.ne.u32 %p1, %r1, 0; {logic}.pred %p0, %p0, %p1;"
    release = rng.choice(["relaxed", "release"])
    return rng.choice(
        [
            *[f"st.{release}.gpu.u32 {word}, {value};"] * 3,
            *[f"red.{release}.gpu.add.u32 {word}, 1;"] * 4,
            *[load + KEEP] * 2,
            load,
            f"atom.add.u32 %r0, {word}, 1; {KEEP}",
            f"atom.exch.b32 %r0, {word}, {value};",
            f"atom.cas.b32 %r0, {word}, {value - 1}, {value}; {KEEP}",
            *[until(load, test)] * 2,
            until(load, test) + KEEP,
            f"{{ {load} setp.{test} @%p0 bra done; {until(load, test)} done: }}",
            until(either, both) + rng.choice(["", KEEP]),
            until("atom.acquire.gpu.cas.b32 %r0, [%memory+8], 0, 1;", "eq.u32 %p0, %r0, 0;")
            + "ld.u32 %r0, [%memory+12]; st.u32 [%memory+12], %thread;"
            + f"{KEEP} st.release.gpu.u32 [%memory+8], 0;",
            rng.choice(["fence.sc.gpu;", "fence.acq_rel.gpu;"]),
            rng.choice(["st.u32 [%memory+16], %block;", f"ld.u32 %r0, [%memory+16]; {KEEP}"]),
        ]
    )


def counter_statement(rng):
    """Atomics that commute, tickets that are only tested, and what can tell their order."""
    word, value = f"[%memory+{rng.choice([0, 0, 0, 4])}]", rng.choice([1, 1, 1, 2, 3])
    sem = rng.choice(["relaxed", "relaxed", "release", "acq_rel"])
    ticket = f"atom.{sem}.gpu.{rng.choice(['add'] * 4 + ['inc'])}.u32 %r0, {word}, {value};"
    test = f"{rng.choice(['eq', 'eq', 'lt', 'ge'])} %r0, {rng.randint(0, 3)}"
    mine = "mad.wide.u32 %d0, %block, 4, %memory; st.relaxed.gpu.u32 [%d0+16], 1;"
    other = f"ld{rng.choice(['.relaxed.gpu'] * 4 + [''])}.u32 %r0,"
    other += f"[%memory+{rng.choice([16, 20, 24])}];"
    load = f"ld.{rng.choice(['relaxed', 'acquire'])}.gpu.u32 %r1, {word};"
    won = "mad.lo.u32 %result, %result, 7, 1;"
    return rng.choice(
        [
            *[ticket + only(test, won)] * 5,
            *[mine + ticket + only(test, other + KEEP)] * 3,
            ticket + "shr.u32 %r0, %r0, 1;" + KEEP,
            ticket + until(load + "xor.b32 %r1, %r1, %r0;", "ge.u32 %p0, %r1, 2;"),
            *[ticket] * 2,
            *[f"red.{rng.choice(['add.u32'] * 3 + ['max.u32', 'or.b32'])} {word}, {value};"] * 3,
            until(load, f"{rng.choice(['ge', 'ge', 'eq'])}.u32 %p0, %r1, {rng.randint(1, 3)};"),
            load + "mov.u32 %r0, %r1;" + KEEP,
            "fence.sc.gpu;",
        ]
    )


def update_statement(rng, scope):
    """An atomic that may commute, between accesses that only its place in the order may protect."""
    sem = rng.choice(["relaxed"] * 3 + ["release", "acq_rel"])
    op = rng.choice(["add.u32 {}, 1;"] * 6 + ["dec.u32 {}, 2;", "or.b32 {}, 1;"]).format(
        "[%memory]"
    )
    update = rng.choice([f"atom.{sem}.{scope}.{op.replace(' ', ' %r0, ', 1)}", f"red.{scope}.{op}"])
    tested = only(f"{rng.choice(['eq', 'lt'])} %r0, {rng.randint(1, 2)}", "mov.u32 %result, 1;")
    return update + tested * (update.startswith("atom") and rng.random() < 0.3)


def protected_statement(rng, count):
    sem, scope = rng.choice(["relaxed", "acquire"]), rng.choice(["gpu", "gpu", "gpu", "cta"])
    awaited = rng.choice([count, count, rng.randint(1, count)])
    test = f"{rng.choice(['ge', 'ge', 'eq'])}.u32 %p0, %r1, {awaited};"
    idle = rng.choice(["add.u32 {}, 0;", "or.b32 {}, 0;", f"cas.b32 {{}}, {awaited}, {awaited};"])
    idle = f"atom.{rng.choice([sem, 'acq_rel'])}.gpu." + idle.format("%r1, [%memory]")
    return rng.choice(
        [
            *[until(f"ld.{sem}.{scope}.u32 %r1, [%memory];", test)] * 2,
            *[until(idle, test) + rng.choice(["", "", "mov.u32 %r0, %r1;" + KEEP])] * 3,
            idle + "mov.u32 %r0, %r1;" + KEEP,
            f"ld{rng.choice(['', '.relaxed.cta', '.relaxed.gpu'])}.u32 %r0, [%memory]; {KEEP}",
            rng.choice(["st.u32 [%memory], 0;", "red.add.u32 [%memory], 1;"]),
            rng.choice(["fence.sc.gpu;", "fence.acq_rel.gpu;"]),
        ]
    )


def random_updates(seed):
    """Two or three blocks update one counter. One writes a word before, and one reads it after."""
    rng = random.Random(seed)
    count, scope = rng.choice([2, 2, 3]), rng.choice(["gpu"] * 3 + ["sys"])
    writer, reader = rng.sample(range(count), 2)
    lines = [update_statement(rng, rng.choice([scope] * 5 + ["gpu"])) for _ in range(count)]
    if rng.random() < 0.3:  # This flag orders the steps, and no memory.
        lines[writer] += "st.relaxed.gpu.u32 [%memory+8], 1;"
        lines[reader] += until("ld.relaxed.gpu.u32 %r1, [%memory+8];", "ne.u32 %p0, %r1, 0;")
    for who in [reader, *rng.choices(range(count), k=rng.randint(0, 4 - count))]:
        lines[who] += protected_statement(rng, count)
    if rng.random() < 0.6:
        order = rng.choice(["", ".relaxed.gpu"])
        fences = rng.choices(["fence.sc.gpu;"] * 3 + ["fence.acq_rel.gpu;", ""], k=2)
        lines[writer] = f"st{order}.u32 [%memory+4], 1;" + fences[0] + lines[writer]
        lines[reader] += fences[1] + f"ld{order}.u32 %r0, [%memory+4];" + KEEP
    body = "".join(only(f"eq %block, {who}", text) for who, text in enumerate(lines))
    return source(body), (count, 1), {}


def relay_statement(rng):
    """It reads the flag, or changes it, or both. What it reads is often unused."""
    value, other = rng.randint(1, 2), rng.randint(0, 2)
    sem = rng.choice(["relaxed"] * 4 + ["acquire"])
    op = rng.choice(["add.u32"] * 4 + ["exch.b32", "max.u32", "or.b32", "inc.u32"])
    load = f"ld.{sem}.gpu.u32 %r0, [%memory];"
    update = f"atom.{sem}.gpu.{op} %r0, [%memory], {rng.choice([value] * 4 + [0])};"
    swap = f"atom.{sem}.gpu.cas.b32 %r0, [%memory], {other}, {value};"
    poll = until(rng.choice([load, load, load, swap]), "ne.u32 %p0, %r0, 0;")
    read = rng.choice([load, update, update, swap, poll, poll])
    return rng.choice(
        [
            *[read] * 5,
            read + KEEP,
            read + only(f"eq %r0, {other}", "mov.u32 %result, 1;"),
            f"red.add.u32 [%memory], {value};",
            f"st.relaxed.gpu.u32 [%memory], {value};",
        ]
    )


def random_relays(seed):
    """Kernels of one thread, each with its stream and whether the host then waits for that.

    The first writes a word and sets a flag. The last reads the word, and often has the only fence.
    """
    rng = random.Random(seed)
    order = rng.choice(["", "", ".relaxed.gpu"])
    signal = rng.choice(["red.{}.gpu.add.u32 [%memory], 1;", "st.{}.gpu.u32 [%memory], 1;"])
    signal = rng.choice(
        [signal.format("release")] * 2 + ["fence.sc.gpu;" + signal.format("relaxed")]
    )
    launches = [(f"st{order}.u32 [%memory+4], 1;" + signal, 0, False)]
    for stream in [2] * (rng.random() < 0.6) + [1]:
        body = "".join(relay_statement(rng) for _ in range(rng.choice([1, 1, 2])))
        launches.append((body, stream, stream == 1 and rng.random() < 0.7))
    rng.shuffle(launches)
    acquire = rng.choice(["fence.sc.gpu;"] * 3 + ["", relay_statement(rng) + "fence.acq_rel.gpu;"])
    launches.append((acquire + f"ld{order}.u32 %result, [%memory+4];", 1, False))
    return [(source(body), stream, waits) for body, stream, waits in launches]


def election_statement(rng, lanes):
    """%p1 holds in the elected lane, and %d0 points to a word of the lane's own."""
    lane, word = rng.randrange(lanes), rng.choice(["[%memory]", "[%memory]", "[%d0]"])
    action = rng.choice(
        [
            *[f"st.u32 {word}, {rng.choice(['1', '%lane', '%r2'])};"] * 3,
            *[f"ld.u32 %r0, {word}; st.u32 [%memory+28], %r0;"] * 3,
            f"st.{rng.choice(['relaxed', 'release'])}.gpu.u32 [%memory+24], %r2;",
            "fence.acq_rel.gpu;",
            f"mov.u32 %r2, {rng.choice(['2', '%lane'])};",
            only(f"eq %r2, {lane}", "st.u32 [%memory+20], 1;"),
        ]
    )
    others = 0xFFFFFFFF & ~(1 << lane)
    return rng.choice(
        [
            *[f"{{ @!%p1 bra rest; {action} rest: }}"] * 3,
            *[f"@%p1 {action}" if action.count(";") == 1 else ""] * 2,
            *[only(f"{rng.choice(['eq', 'eq', 'le'])} %lane, {lane}", action)] * 3,
            "bar.warp.sync -1;",
            "bar.warp.sync -1;",
            only(f"ne %lane, {lane}", f"bar.warp.sync {others};"),
            f"shfl.sync.idx.b32 %r2, %r2, {lane}, 31, -1;",
        ]
    )


def random_elections(seed):
    """Four or five lanes, whose results do not show which was elected unless memory does."""
    rng = random.Random(seed)
    lanes = rng.randint(4, 5)
    body = "mov.u32 %r2, 7; mad.wide.u32 %d0, %lane, 4, %memory; elect.sync _|%p1, -1;"
    body += "".join(election_statement(rng, lanes) for _ in range(rng.randint(3, 6)))
    return source(body), (1, lanes), {}


def meeting_statement(rng):
    """For blocks of two threads: loops that vote or meet at a barrier."""
    word, value = f"[%memory+{rng.choice([0, 0, 4])}]", rng.randint(1, 2)
    test = f"{rng.choice(['ge', 'ge', 'eq'])}.u32 %p0, %r0, {value};"
    poll = f"mov.u32 %r0, 0; @%first ld.relaxed.gpu.u32 %r0, {word};"
    each = (
        "and.b32 %r1, %thread, 1; mad.wide.u32 %d0, %r1, 4, %memory; ld.relaxed.gpu.u32 %r0, [%d0];"
    )
    share = (
        "bar.sync 0; @%first st.shared.u32 [words], %r0; bar.sync 0; ld.shared.u32 %r0, [words];"
    )
    return rng.choice(
        [
            *[f"@%first st.relaxed.gpu.u32 {word}, {value};"] * 3,
            *[f"@%first red.add.u32 {word}, 1;"] * 3,
            until(poll + share, test) + KEEP,
            until(poll, test + "bar.red.or.pred %p0, 0, %p0;") + KEEP,
            until(each, test + f"vote.sync.{rng.choice(['any', 'all'])}.pred %p0, %p0, -1;") + KEEP,
            f"@%first atom.add.u32 %r0, {word}, 1;"
            + share
            + only("eq %r0, 1", "mov.u32 %result, 1;"),
            "elect.sync _|%p1, -1; @%p1 atom.exch.b32 %r0, [%memory+8], %lane;",
        ]
    )


def broadcast_loop(rng, last, signals):
    """One thread polls for its block, as in Triton. Now and then a part is moved or broken."""

    def mostly(usual, *others):
        return rng.choice(others) if rng.random() < 0.05 else usual

    word = f"[%memory+{mostly(0, 4)}]"  # Nothing signals at 4.
    poll = rng.choice(
        [
            *[f"ld.acquire.gpu.u32 %r1, {word};"] * 4,
            f"ld.relaxed.gpu.u32 %r1, {word};",
            f"atom.acq_rel.gpu.add.u32 %r1, {word}, 0;",
            f"atom.acquire.gpu.cas.b32 %r1, {word}, {rng.randint(0, 1)}, {rng.randint(1, 2)};",
            f"atom.acq_rel.gpu.exch.b32 %r1, {word}, {rng.randint(0, 1)};",
        ]
    )
    # %r3 is what the thread waits for, %r4 counts attempts, and %r5 is where the thread loads.
    before = f"mov.u32 %r3, {rng.choice([1, signals])}; mov.u32 %r4, 0; mov.u32 %r5, words;"
    before += mostly("", "@!%first mov.u32 %r3, 0;", "@!%first add.u32 %r5, %r5, 4;")
    before += f"setp.{mostly('eq.u32 %p1, %thread, 0', 'le.u32 %p1, %thread, 1')};"
    before += mostly("", f"setp.eq.u32 %p1, %thread, {last};")
    top, bottom = rng.choice([("bar.sync 0;", "")] * 10 + [("", "bar.sync 0;")] * 3 + [("", "")])
    inside = mostly("", "min.u32 %r4, %r4, 1; add.u32 %r4, %r4, 1;", "st.u32 [%slot], %r4;")
    attempt = f"""{top} mov.u32 %r1, 0; @%p1 {poll} @%p1 st.shared.u32 [words], %r1;
    bar.sync 0; ld.shared.u32 %r0, [%r5]; {inside} {bottom}"""
    after = rng.choice(
        [
            *[""] * 4,
            KEEP,
            "mov.u32 %r0, %r1;" + KEEP,
            "ld.shared.u32 %r0, [words];" + KEEP,
            "fence.acq_rel.gpu;",
        ]
    )
    after += "mov.u32 %r0, %r4;" + KEEP
    return before + until(attempt, f"{mostly('ge', 'eq')}.u32 %p0, %r0, %r3;") + after


def signal_statement(rng):
    """For one thread: it may use global memory or the shared word, and then it signals."""
    access = rng.choice(
        [
            *[""] * 3,
            *["st.u32 [%memory+16], 1;"] * 2,
            "st.shared.u32 [words], 1;",
            "ld.shared.u32 %r0, [words];" + KEEP,
        ]
    )
    sem = rng.choice(["release"] * 5 + ["relaxed"])
    signal = rng.choice(["red.{}.gpu.add.u32 {}, 1;"] * 3 + ["st.{}.gpu.u32 {}, 2;"])
    return access + signal.format(sem, "[%memory]")


def random_broadcasts(seed):
    """Two blocks of one warp or two, of which the first or both wait as a whole."""
    rng = random.Random(seed)
    last, signals = rng.choice([1, 1, 32]), rng.choices([0, 1, 1], k=rng.choice([1, 2, 2]))
    body = "@%first st.shared.v2.u32 [words], {0, 0}; bar.sync 0;"
    for who in range(2):
        lines = ""
        for _ in range(signals.count(who)):
            thread = rng.choice([0, last])
            leaves = "exit;" * (thread and rng.random() < 0.1)
            lines += only(f"eq %thread, {thread}", signal_statement(rng) + leaves)
        if not who or rng.random() < 0.25:
            lines += broadcast_loop(rng, last, len(signals))
            read = "ld.u32 %r0, [%memory+16];" + KEEP
            lines += only(
                f"eq %thread, {rng.choice([0, last])}",
                rng.choice(["", read, read, signal_statement(rng)]),
            )
        body += only(f"eq %block, {who}", lines)
    return source(body), (2, last + 1), {"max_steps": 5000}


def barrier_statement(rng):
    bar, parity = f"bars+{rng.choice([0, 0, 8])}", rng.choice([0, 0, 0, 1])
    test = f"mbarrier.test_wait.parity.shared.b64 %p0, [{bar}], {parity}; selp.u32 %r0, 1, 2, %p0;"
    return rng.choice(
        [
            *[f"mbarrier.arrive.shared.b64 _, [{bar}];"] * 6,
            *[wait(bar, parity)] * 2,
            *[test + KEEP] * 2,
            "".join(f"mbarrier.{op}_tx.shared.b64 [{bar}], 4;" for op in ("expect", "complete")),
            f"bar.{rng.choice(['arrive', 'sync'])} 1, 64;",
            f"atom.add.u32 %r0, [%memory], 1; {KEEP}",
            f"ld.relaxed.gpu.u32 %r0, [%memory]; {KEEP}",
        ]
    )


def random_kernel(seed):
    """Two or three threads: of as many CTAs, warps or lanes, or of warps that share barriers."""
    rng = random.Random(seed)
    count, kind = rng.choice([2, 2, 3]), rng.choice(["block", "warp", "lane", "bars", "bars"])
    statement = barrier_statement if kind == "bars" else memory_statement
    body = "" if kind in ("block", "lane") else "setp.ne.u32 %p0, %lane, 0; @%p0 exit;"
    if kind == "bars":
        counts = rng.randint(1, 2), rng.randint(1, 3)
        body += "".join(
            f"@%first mbarrier.init.shared.b64 [bars+{8 * i}], {n};" for i, n in enumerate(counts)
        )
        body += "bar.sync 0;"
    for who in range(count):
        lines = "\n".join(statement(rng) for _ in range(rng.randint(1, 5 - count)))
        body += only(f"eq %{'warp' if kind == 'bars' else kind}, {who}", lines)
    shape = {"block": (count, 1), "lane": (1, count)}.get(kind, (1, 32 * count))
    options = {"resident_ctas": rng.choice([1, 2])} if kind == "block" and seed % 3 == 0 else {}
    return source(body), shape, options


def random_counters(seed):
    """Three or four blocks, most of which run the same lines."""
    rng = random.Random(seed)
    count = rng.choice([3, 3, 4])
    common = counter_statement(rng)
    lines = [rng.choice([common, common, counter_statement(rng)]) for _ in range(count)]
    lines[rng.randrange(count)] += counter_statement(rng) * (count == 3)
    body = "".join(only(f"eq %block, {who}", text) for who, text in enumerate(lines))
    return source(body), (count, 1), {"resident_ctas": 2} if seed % 8 == 0 and count == 3 else {}


def random_meetings(seed):
    rng = random.Random(seed)
    lines = [
        "".join(meeting_statement(rng) for _ in range(count)) for count in (2, rng.randint(1, 2))
    ]
    body = "".join(only(f"eq %block, {who}", text) for who, text in enumerate(lines))
    return source(body), (2, 2), {}


def multimem_statement(rng):
    """%d1 is the multicast address of %memory."""
    offset, value = rng.choice([0, 0, 4]), rng.randint(1, 2)
    own, every = f"[%memory+{offset}]", f"[%d1+{offset}]"
    release, acquire = rng.choice(["relaxed", "release"]), rng.choice(["relaxed", "acquire"])
    load = f"ld.{acquire}.sys.u32 %r0, {own};"
    total = f"multimem.ld_reduce.{acquire}.sys.global.add.u32 %r0, {every};"
    return rng.choice(
        [
            *[f"multimem.st.{release}.sys.global.u32 {every}, {value};"] * 3,
            *[f"multimem.red.{release}.sys.global.add.u32 {every}, {value};"] * 2,
            *[total + KEEP] * 3,
            *[load + KEEP] * 2,
            f"st.{release}.sys.u32 {own}, {value};",
            until(rng.choice([load, total]), f"ge.u32 %p0, %r0, {value};"),
        ]
    )


def random_multimem(seed):
    """One thread on each of two or three GPUs. The word at 8 has its rank."""
    rng = random.Random(seed)
    count = rng.choice([2, 2, 3])
    body = "ld.u64 %d1, [%memory+16]; ld.u32 %block, [%memory+8];"
    for who in range(count):
        lines = "".join(multimem_statement(rng) for _ in range(rng.randint(1, 5 - count)))
        body += only(f"eq %block, {who}", lines)
    return source(body), (1, 1), {"gpus": count}
