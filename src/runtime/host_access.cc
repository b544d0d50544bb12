// `host.read [address], size` and `host.write`, which are not PTX. They stand for an operation that
// the host computes in stream order, such as one of torch's. They move no bytes.
#include "machine/memory.h"
#include "program/decoder.h"

namespace sim {
namespace {

template <AccessKind kKind>
void Touch(Warp& warp, const Inst& inst, Mask lanes) {
  for (int lane : Lanes(lanes)) {
    const Agent agent{warp, lane, inst};
    const uint64_t size = warp.Get(inst.ops[1], lane);
    const Ref ref = Resolve(agent, Space::kGlobal, warp.Address(inst.ops[0], lane), size, 1);
    detail::Access(agent, ref, size, kKind, {});
  }
}

template <AccessKind kKind>
void DecodeTouch(Decoder& d) {
  d.inst.space = Space::kGlobal;
  d.Address();
  d.Src(Type::kU64);
  d.inst.exec = Touch<kKind>;
}

const Family kHostAccesses{{"host.read", DecodeTouch<AccessKind::kRead>},
                           {"host.write", DecodeTouch<AccessKind::kWrite>}};

}  // namespace
}  // namespace sim
