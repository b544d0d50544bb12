// Addresses in distributed shared memory, and cluster launch control.
#include "machine/machine.h"
#include "program/decoder.h"

namespace sim {
namespace {

Type DecodeAddressType(Decoder& d) {
  if (d.Accept("shared::cluster")) d.inst.space = Space::kSharedCluster;
  return d.TakeType({Type::kU32, Type::kU64});
}

// The rank is checked when the address is used: kernels map ranks that they never touch.
void DecodeMapAddress(Decoder& d) {
  const Type type = DecodeAddressType(d);
  d.Dst(type);
  d.Src(type);
  d.Src(Type::kU32);
  d.inst.exec = [](Warp& warp, const Inst& inst, Mask lanes) {
    for (int lane : Lanes(lanes)) {
      const uint64_t address = warp.Get(inst.ops[1], lane);
      const uint32_t rank = std::min(warp.U32(inst.ops[2])[lane], 0xFFu);
      warp.Set(inst.ops[0], lane, (address & -kWindowSize) | MapShared(address, rank));
    }
  };
}

void DecodeRankOfAddress(Decoder& d) {
  const Type type = DecodeAddressType(d);
  d.Dst(Type::kU32);
  d.Src(type);
  d.inst.exec = [](Warp& warp, const Inst& inst, Mask lanes) {
    for (int lane : Lanes(lanes)) {
      warp.Set(inst.ops[0], lane, static_cast<uint32_t>(warp.Get(inst.ops[1], lane)) >> kRankShift);
    }
  };
}

// The answer to try_cancel. Its id is poison unless a cluster was cancelled.
struct Response {
  uint32_t id[3];
  uint32_t cancelled;
};

constexpr Response kRefusal{{~0u, ~0u, ~0u}, false};

// The query at which a CTA has learnt that there was nothing left to cancel.
struct Refusal : Extension {
  const Inst* seen_at = nullptr;
};

class TryCancel : public AsyncOp {
 public:
  explicit TryCancel(const Agent& issuer)
      : AsyncOp(issuer.warp, Bit(issuer.lane), issuer.inst),
        response_(Resolve(issuer, inst.space, warp.Address(inst.ops[0], issuer.lane), 16, 16)),
        barrier_(ResolveMBarrier(issuer, inst.space, warp.Address(inst.ops[1], issuer.lane))) {
    if (response_.cta != &warp.cta || barrier_.cta != &warp.cta) {
      Fail(issuer, "remote-address", "both addresses must be in the block's own shared memory");
    }
    if (const Inst* query = warp.cta.state.Get<Refusal>().seen_at) {
      Flag(issuer, "cancel-after-refusal",
           Str("the block has already seen a request fail, at ", Where(*query)));
    }
    if (inst.mode) parts = LowBits(warp.cta.cluster.ctas.size());
  }

  void Complete() override {
    Launch& launch = warp.cta.launch;
    if (!answer_ && !launch.unstarted.empty()) {
      const Dim3 first = launch.CtaId(launch.clusters().At(launch.TakeUnstarted()), 0);
      answer_ = {{first.x, first.y, first.z}, true};
    }
    answer_ = answer_.value_or(kRefusal);
    const Agent self = agent();
    const uint32_t rank = inst.mode ? part : warp.cta.rank;
    Write(self, Space::kSharedCluster, MapShared(response_.address, rank), *answer_,
          {.proxy = Proxy::kAsync});
    const Ref barrier =
        ResolveMBarrier(self, Space::kSharedCluster, MapShared(barrier_.address, rank));
    MBarrierCompleteTx(self, barrier, sizeof(Response), {Sem::kRelease, Scope::kCluster});
  }

 private:
  const Ref response_, barrier_;
  std::optional<Response> answer_;  // Decided as the first receiver gets it.
};

void DecodeTryCancel(Decoder& d) {
  d.Expect("async");
  d.Expect("mbarrier::complete_tx::bytes");
  d.Expect("b128");
  if (d.Accept("shared::cta")) d.inst.space = Space::kShared;
  d.inst.mode = d.Accept("multicast::cluster::all");
  d.Address();
  d.Address();
  d.inst.traits.role = Role::kCancel;
  d.inst.traits.async = AsyncKind::kMBarrier;
  d.inst.exec = [](Warp& warp, const Inst& inst, Mask lanes) {
    for (int lane : Lanes(lanes)) Defer(std::make_unique<TryCancel>(Agent{warp, lane, inst}));
  };
}

// Writes the response's words, from word `inst.mode` on, to the operands before the last.
void QueryCancel(Warp& warp, const Inst& inst, Mask lanes) {
  const uint64_t* halves = warp.U64(inst.ops.back());
  for (int lane : Lanes(lanes)) {
    for (size_t i = 0; i + 1 < inst.ops.size(); ++i) {
      const size_t index = inst.mode + i;
      const uint32_t word = halves[index / 2 * kWarpSize + lane] >> (index % 2 * 32);
      if (inst.ops[i].bits == 1) {
        const uint64_t bits[] = {halves[lane], halves[kWarpSize + lane]};
        if (!std::memcmp(bits, &kRefusal, sizeof bits))
          warp.cta.state.Get<Refusal>().seen_at = &inst;
        warp.SetPred(inst.ops[i], Bit(lane), word == 1 ? kAllLanes : 0);
      } else {
        warp.Set(inst.ops[i], lane, word);
      }
    }
  }
}

void DecodeQueryCancel(Decoder& d) {
  const int form = d.ExpectOneOf({"get_first_ctaid::x", "get_first_ctaid::y", "get_first_ctaid::z",
                                  "is_canceled", "get_first_ctaid"});
  if (form == 4) d.Expect("v4");
  d.DstVector(d.TakeType({form == 3 ? Type::kPred : Type::kB32}), form == 4 ? 4 : 1);
  d.Src(d.TakeType({Type::kB128}));
  d.inst.mode = form % 4;
  d.inst.exec = QueryCancel;
}

const Family kCluster{
    {"mapa", DecodeMapAddress},
    {"getctarank", DecodeRankOfAddress},
    {"clusterlaunchcontrol.try_cancel", DecodeTryCancel},
    {"clusterlaunchcontrol.query_cancel", DecodeQueryCancel},
};

}  // namespace
}  // namespace sim
