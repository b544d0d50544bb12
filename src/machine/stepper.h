// What a search needs of the machine, to run synchronizing instructions one thread at a time.
#pragma once

#include "machine/observer.h"

namespace sim {

class Stepper : public StepObserver {
 public:
  // Which of `lanes` must stop before `inst`, which synchronizes, until `Warp::Step` names them.
  virtual Mask Stops(Warp& warp, const Inst& inst, Mask lanes) = 0;
  // Every lane of `members` has come to one collective instruction, or has exited.
  virtual void OnRendezvous(const Warp& warp, Mask members, const Parties& parties) = 0;
  // A setmaxnreg takes `count` registers a thread from its CTA's pool, or returns them if negative.
  virtual void OnRegistersTaken(const Warp& warp, int32_t count) = 0;
  // `lanes` were blocked, and will now try their instruction again or go on past it.
  virtual void OnWake(const Warp& warp, Mask lanes) = 0;
  // The running acquire would conflict with an earlier access but for what it has just acquired.
  virtual void OnAcquireOrdersItself() = 0;
  // How many of the newest writes the running atomic is not also tried before.
  virtual uint32_t CommutingWrites() const = 0;
  // An access to `ref` would race, had two such atomics come in the other order.
  virtual void OnOrderedByCommutingWrite(const Ref& ref) = 0;
  // The running store is in no order with an earlier one, and stores the same value.
  virtual void OnEqualStores() = 0;
  // A read follows one of several plain stores of one value, and races with another.
  virtual void OnFollowsOneOfEqualStores() = 0;
  // The running store follows one of several stores of its value, and races with another.
  virtual void OnEqualStoresPartlyInOrder() = 0;
  // Whether the running atomic, which changes no value, is to enter the history as a load.
  virtual bool AtomicRunsAsLoad() const = 0;
  // Whether `op` completes only when the search says so. A wait for its group blocks until then.
  virtual bool Schedules(const AsyncOp& op) const = 0;
};

}  // namespace sim
