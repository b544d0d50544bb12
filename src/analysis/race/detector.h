// Finds races by the PTX memory model, and misuse of barriers that this schedule happened to
// survive. docs/architecture.md explains how.
#pragma once

#include <memory>

#include "base/finding.h"
#include "machine/observer.h"

namespace sim::race {

// It adds what it finds to `machine.findings`. Since it knows what precedes
// each load, it also decides which older values a load may return.
class Detector : public Observer {
 public:
  // `fault` has stopped the run, whose CTAs are still there. Adds its cause, if that can be told.
  virtual void OnFault(const Finding& fault, bool may_resume) = 0;
  // Describes the stale reads since the last call, the likeliest cause of a failure first.
  virtual std::vector<Finding> TakeStaleReads() = 0;
  // For a buffer that began as poison: which bytes the host or a kernel has written.
  virtual void MarkWritten(const Allocation& buffer, uint64_t offset, uint64_t size) = 0;
  virtual bool IsWritten(const Allocation& buffer, uint64_t offset) = 0;
};

std::unique_ptr<Detector> MakeDetector(Machine& machine);

}  // namespace sim::race
