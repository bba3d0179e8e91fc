// This library gives a CPU build of PyTorch a CUDA device whose memory is the host's. It has only
// what Python cannot register: the device guard, the allocators, and the operators on storage.

#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <sys/mman.h>
#include <torch/library.h>

#include <map>
#include <mutex>

using namespace at;

namespace {

std::mutex lock;
int64_t live_bytes, peak_bytes;
DeviceIndex device_count = 1;
thread_local DeviceIndex current;

// All work is done when its call returns, so streams and events have nothing to order.
struct Guard : c10::impl::NoOpDeviceGuardImpl<kCUDA> {
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return {kCUDA, current}; }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device old = getDevice();
    setDevice(device);
    return old;
  }
  Stream getStream(Device device) const noexcept override {
    return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
} guard;

// A block's pages cost nothing until they are touched, so a model may be larger than the host.
struct Block {
  size_t size;
  bool is_pinned;
};
auto& blocks = *new std::map<const void*, Block>;  // Tensors may outlive static destructors.

void release(void* data) {
  std::lock_guard held(lock);
  Block block = blocks.extract(data).mapped();
  if (!block.is_pinned) live_bytes -= block.size;
  munmap(data, block.size);
}

template <bool is_pinned>
struct BlockAllocator : Allocator {
  DataPtr allocate(size_t size) override {
    Device device = is_pinned ? Device(kCPU) : guard.getDevice();
    if (!size) return {nullptr, device};
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    TORCH_CHECK(data != MAP_FAILED, "CUDA out of memory");
    std::lock_guard held(lock);
    blocks[data] = {size, is_pinned};
    if (!is_pinned) peak_bytes = std::max(peak_bytes, live_bytes += size);
    return {data, data, release, device};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
};
BlockAllocator<false> on_device;
BlockAllocator<true> pinned;

Tensor empty_on_device(IntArrayRef size, std::optional<ScalarType> dtype, std::optional<Layout>,
                       std::optional<Device> device, std::optional<bool>,
                       std::optional<MemoryFormat> format) {
  c10::DeviceGuard chosen(*device);
  return at::detail::empty_generic(size, &on_device, DispatchKeySet(DispatchKey::CUDA),
                                   c10::dtype_or_default(dtype), format);
}

Tensor strided_on_device(IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> dtype,
                         std::optional<Layout>, std::optional<Device> device, std::optional<bool>) {
  c10::DeviceGuard chosen(*device);
  return at::detail::empty_strided_generic(size, stride, &on_device,
                                           DispatchKeySet(DispatchKey::CUDA),
                                           c10::dtype_or_default(dtype));
}

// Return a CPU tensor that shares the memory of a CUDA tensor, and keeps it alive.
Tensor on_host(const Tensor& tensor) {
  auto* owner = new Storage(tensor.storage());
  DataPtr data(owner->mutable_data(), owner, [](void* each) { delete (Storage*)each; }, kCPU);
  Storage alias(Storage::use_byte_size_t(), owner->nbytes(), std::move(data));
  Tensor host =
      at::detail::make_tensor<TensorImpl>(std::move(alias), DispatchKey::CPU, tensor.dtype());
  host.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                    tensor.storage_offset());
  return host;
}

void resize_storage(const Tensor& tensor, int64_t size) {
  native::resize_bytes_cpu(tensor.storage().unsafeGetStorageImpl(), size);
}

bool registered = [] {
  c10::impl::registerDeviceGuard(kCUDA, &guard);
  c10::SetAllocator(kCUDA, &on_device);
  return true;
}();

}  // namespace

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex getCurrentDevice() const override { return current; }
  Allocator* getCUDADeviceAllocator() const override { return &on_device; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned; }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard held(lock);
    auto found = blocks.find(data);
    return found != blocks.end() && found->second.is_pinned;
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

TORCH_LIBRARY(emulated_cuda, library) {
  library.def("resize_storage", resize_storage);
  library.def("on_host(Tensor tensor) -> Tensor");
  library.impl("on_host", DispatchKey::CUDA, on_host);
  library.impl("on_host", DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty_on_device);
  library.impl("empty_strided", strided_on_device);
  library.impl("as_strided", native::as_strided_tensorimpl);
  library.impl("view", native::view);
  library.impl("_reshape_alias", native::_reshape_alias);
  library.impl("unfold", native::unfold);
  library.impl("view_as_real", native::view_as_real);
  library.impl("view_as_complex", native::view_as_complex);
  library.impl("resize_", native::resize_);
  library.impl("is_set_to", native::is_set_to);
  library.impl("set_.source_Tensor", native::set_tensor_);
  library.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, Storage)>(native::set_));
  library.impl("set_.source_Storage_storage_offset", native::set_storage_cpu_);
}

extern "C" {
void set_device_count(int count) { device_count = count; }
int64_t memory_allocated() { return live_bytes; }
int64_t max_memory_allocated() { return peak_bytes; }
void reset_peak_memory_stats() { peak_bytes = live_bytes; }
}
