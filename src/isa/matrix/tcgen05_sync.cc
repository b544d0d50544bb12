// tcgen05.commit, and the waits and fences of tcgen05.
#include "isa/issue.h"
#include "machine/tmem.h"

namespace sim {
namespace {

class Commit : public AsyncOp {
 public:
  Commit(Warp& warp, int lane, const Inst& inst) : AsyncOp(warp, Bit(lane), inst) {
    CtaGroup checked(agent(), inst.mode);
    const uint64_t address = warp.Address(inst.ops[0], lane);
    Space space = inst.space;
    if (space == Space::kGeneric && address < kWindowSize) {
      Flag(agent(), idiom::kSharedAddressAsGeneric,
           Str(Hex{address}, " is a shared address, and this form takes a generic one"));
      space = Space::kSharedCluster;
    }
    Ref barrier = ResolveMBarrier(agent(), space, address);
    uint64_t mask = inst.ops.size() > 1 ? warp.Get(inst.ops[1], lane) : Bit(barrier.cta->rank);
    for (int rank : MulticastRanks(agent(), mask)) {
      barriers_.push_back(MBarrierIn(agent(), barrier, rank));
    }
    parts = LowBits(barriers_.size());
  }

  void Complete() override { MBarrierArrive(agent(), barriers_[part], 1, kReleaseToCluster); }

 private:
  std::vector<Ref> barriers_;
};

void DecodeCommit(Decoder& d) {
  d.inst.mode = TakeCtaGroup(d);
  d.Expect("mbarrier::arrive::one");
  d.Expect("b64");
  if (d.Accept("shared::cluster")) d.inst.space = Space::kSharedCluster;
  d.Address();
  if (d.Accept("multicast::cluster")) d.Src(Type::kB16);
  IssuePerLane<Commit>(d, AsyncKind::kTensor);
}

// Loads and stores take effect at once, so only an observer has anything to do here.
void Fence(Warp& warp, const Inst& inst, Mask lanes) {
  warp.machine.observers.Notify(&Observer::OnFence, {warp, lanes, inst, FenceKind(inst.mode), {}});
}

template <FenceKind kKind>
void DecodeFence(Decoder& d) {
  d.inst.mode = static_cast<uint32_t>(kKind);
  d.inst.exec = Fence;
}

template <FenceKind kKind>
void DecodeWait(Decoder& d) {
  DecodeFence<kKind>(d);
  d.inst.traits.awaits_tensor_loads = kKind == FenceKind::kTensorWaitLoad;
  d.Expect("sync");
  d.Expect("aligned");
  d.inst.exec = [](Warp& warp, const Inst& inst, Mask lanes) {
    if (warp.Converge(inst, lanes)) Fence(warp, inst, lanes);
  };
}

const Family kFamily{
    {"tcgen05.commit", DecodeCommit},
    {"tcgen05.fence::before_thread_sync", DecodeFence<FenceKind::kTensorBefore>},
    {"tcgen05.fence::after_thread_sync", DecodeFence<FenceKind::kTensorAfter>},
    {"tcgen05.wait::ld", DecodeWait<FenceKind::kTensorWaitLoad>},
    {"tcgen05.wait::st", DecodeWait<FenceKind::kTensorWaitStore>},
};

}  // namespace
}  // namespace sim
