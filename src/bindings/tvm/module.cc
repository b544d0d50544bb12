// Stands in for TVM's CUDA module and tensors, so that its host code runs unchanged.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>

namespace sim {
namespace {

namespace ffi = tvm::ffi;

class CudaModule final : public ffi::ModuleObj {
 public:
  // `find` maps the name of a kernel or of a runtime function to a function, or to none.
  CudaModule(ffi::Bytes serialized, ffi::String source, ffi::Function find)
      : serialized_(std::move(serialized)), source_(std::move(source)), find_(std::move(find)) {}

  const char* kind() const override { return "cuda"; }
  int GetPropertyMask() const override {
    return ffi::Module::kBinarySerializable | ffi::Module::kRunnable;
  }
  ffi::Bytes SaveToBytes() const override { return serialized_; }
  ffi::String InspectSource(const ffi::String& format) const override {
    return format.empty() || format == "cuda" ? source_ : ffi::String();
  }
  ffi::Optional<ffi::Function> GetFunction(const ffi::String& name) override {
    return find_(name).cast<ffi::Optional<ffi::Function>>();
  }

 private:
  ffi::Bytes serialized_;
  ffi::String source_;
  ffi::Function find_;
};

ffi::Module MakeModule(ffi::Bytes serialized, ffi::String source, ffi::Function find) {
  return ffi::Module(ffi::make_object<CudaModule>(serialized, source, find));
}

ffi::Bytes Serialize(ffi::Module module) { return module->SaveToBytes(); }

// The host code passes a tensor's address on, and never reads through it.
ffi::Tensor MakeTensor(int64_t address, DLDataType dtype, ffi::Shape shape, ffi::Shape strides,
                       int gpu) {
  struct Unowned {
    int64_t address;
    void AllocData(DLTensor* tensor) { tensor->data = reinterpret_cast<void*>(address); }
    void FreeData(DLTensor*) {}
  };
  return ffi::Tensor::FromNDAllocStrided(Unowned{address}, shape, strides, dtype, {kDLCUDA, gpu});
}

}  // namespace
}  // namespace sim

TVM_FFI_DLL_EXPORT_TYPED_FUNC(make_module, sim::MakeModule)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(serialize, sim::Serialize)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(make_tensor, sim::MakeTensor)
