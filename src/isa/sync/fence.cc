// fence and membar. Only the observers act on these.
#include "machine/machine.h"
#include "program/decoder.h"

namespace sim {
namespace {

void Fence(Warp& warp, const Inst& inst, Mask lanes) {
  warp.machine.observers.Notify(&Observer::OnFence,
                                {warp, lanes, inst, static_cast<FenceKind>(inst.mode), inst.order});
}

void SetFence(Decoder& d, FenceKind kind) {
  d.inst.mode = static_cast<uint32_t>(kind);
  d.inst.traits.role = Role::kFence;
  d.inst.exec = Fence;
}

void ExpectScope(Decoder& d) {
  if (d.TakeScope(Scope::kNone) == Scope::kNone) d.Refuse("a scope is required");
}

void DecodeOrder(Decoder& d) {
  d.TakeSem({Sem::kSeqCst, Sem::kAcqRel, Sem::kAcquire, Sem::kRelease}, Sem::kAcqRel);
  ExpectScope(d);
  if (d.inst.order.sem == Sem::kRelease && d.Accept("sync_restrict::shared::cta")) {
    d.inst.space = Space::kShared;
  } else if (d.inst.order.sem == Sem::kAcquire && d.Accept("sync_restrict::shared::cluster")) {
    d.inst.space = Space::kSharedCluster;
  }
}

void DecodeFence(Decoder& d) {
  SetFence(d, d.Accept("mbarrier_init") ? FenceKind::kMBarrierInit : FenceKind::kMemory);
  DecodeOrder(d);
}

void DecodeProxyFence(Decoder& d) {
  SetFence(d, FenceKind::kProxy);
  const int form = d.ExpectOneOf({"alias", "async", "async::generic", "tensormap::generic"});
  d.inst.order.proxy = form == 0 ? Proxy::kAlias : form == 3 ? Proxy::kTensorMap : Proxy::kAsync;
  if (form == 1) d.TakeSpace();
  if (form >= 2) DecodeOrder(d);
  if (form == 3 && d.inst.order.sem == Sem::kAcquire) {
    d.Address();
    if (d.Immediate() != 128) d.Refuse("a tensor map has 128 bytes");
  }
}

void DecodeMembar(Decoder& d) {
  SetFence(d, FenceKind::kMemory);
  constexpr Scope kLevels[] = {Scope::kCta, Scope::kGpu, Scope::kSys};
  d.inst.order = {Sem::kSeqCst, kLevels[d.ExpectOneOf({"cta", "gl", "sys"})]};
}

const Family kFences{
    {"fence", DecodeFence},
    {"fence.proxy", DecodeProxyFence},
    {"membar", DecodeMembar},
    {"membar.proxy", DecodeProxyFence},
};

}  // namespace
}  // namespace sim
