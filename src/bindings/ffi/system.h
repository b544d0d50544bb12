// What the files of exported functions share: the objects behind Python's handles, and results.
#pragma once

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/string.h>

#include <mutex>

#include "analysis/race/detector.h"
#include "analysis/timeline/timeline.h"
#include "program/kernel.h"
#include "runtime/runtime.h"

namespace sim {

namespace ffi = tvm::ffi;
using List = ffi::Array<ffi::Any>;
using Integers = ffi::Array<int64_t>;

struct Region;

// A parsed module, and the kernels of it that have been linked.
struct Program {
  struct Entry {
    std::shared_ptr<const Kernel> kernel;
    std::shared_ptr<const Annotations> annotations = nullptr;
  };

  std::shared_ptr<const ptx::Module> module;
  GpuModel gpu = {};
  std::map<std::string, Entry> kernels = {};
  std::mutex mutex = {};  // Machines on several threads share a program, and run without the GIL.

  Entry& Get(const std::string& name);
};

// A machine with its observers.
struct System : Runtime {
  using Runtime::Runtime;
  std::unique_ptr<race::Detector> detector;
  std::unique_ptr<Observer> extents, variables;
  Timeline timeline;
};

inline System& AsSystem(void* handle) { return *static_cast<System*>(handle); }
inline Machine& AsMachine(void* handle) { return AsSystem(handle).machine; }
inline Program& AsProgram(void* handle) { return *static_cast<Program*>(handle); }

List ToList(const Finding& finding);
// From its name, start, size, bits per element, shape and strides.
Region ToRegion(const List& fields);

// The pair of `body`'s result and none, or of none and the fault that it threw.
template <class Body>
List Attempt(Body body) {
  try {
    return {body(), nullptr};
  } catch (const Fault& fault) {
    return {nullptr, ToList(fault.finding)};
  } catch (const std::bad_alloc&) {
    return {nullptr, ToList({"memory-limit/host"})};
  }
}

}  // namespace sim
