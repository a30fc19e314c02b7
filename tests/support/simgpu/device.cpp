// A torch device, "sim", whose memory is the host's. It computes with the CPU's kernels, and is as strict as a GPU.
#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/NativeFunctions.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/Resize.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

#include <atomic>
#include <mutex>
#include <set>

namespace {
using at::Tensor;
constexpr auto SIM = c10::DeviceType::PrivateUse1;
constexpr int MAX_DEVICES = 8;
int device_count = 0;
thread_local c10::DeviceIndex current = 0;

// Waits for the device. A GPU makes the host wait for each read, and also for a blocking copy to the device.

std::atomic<int64_t> host_reads;
bool refuses_waits = false;

void note_wait() { TORCH_CHECK(!refuses_waits, "called a synchronizing operation"); }

void note_host_read() {
  host_reads++;
  note_wait();
}

at::Generator& generator(int device) {
  static std::vector<at::Generator> all;
  while (all.size() < MAX_DEVICES) all.push_back(at::detail::createCPUGenerator());
  return all[device];
}

// Memory, counted for each device.

std::atomic<int64_t> in_use[MAX_DEVICES], peak[MAX_DEVICES];

struct Block { void* data; int64_t size; int device; };

struct Allocator : c10::Allocator {
  c10::DataPtr allocate(size_t n) override {
    auto* block = new Block{c10::alloc_cpu(n), int64_t(n), current};
    peak[current] = std::max(peak[current].load(), in_use[current] += n);
    return {block->data, block, release, c10::Device(SIM, current)};
  }
  static void release(void* context) {
    auto* block = static_cast<Block*>(context);
    in_use[block->device] -= block->size;
    c10::free_cpu(block->data);
    delete block;
  }
  void copy_data(void* to, const void* from, size_t n) const override { default_copy_data(to, from, n); }
} allocator;
REGISTER_ALLOCATOR(SIM, &allocator);

// Pinned memory is ordinary memory whose addresses are remembered.

std::set<const void*> pinned;
std::mutex pinned_lock;

struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t n) override {
    void* data = c10::alloc_cpu(n);
    std::lock_guard lock(pinned_lock);
    pinned.insert(data);
    return {data, data, release, c10::Device(at::kCPU)};
  }
  static void release(void* data) {
    std::lock_guard lock(pinned_lock);
    pinned.erase(data);
    c10::free_cpu(data);
  }
  void copy_data(void* to, const void* from, size_t n) const override { default_copy_data(to, from, n); }
} pinned_allocator;

// What torch asks of any device. There is one stream, and its work is done at once.

struct Guard : c10::impl::NoOpDeviceGuardImpl<SIM> {
  c10::Device getDevice() const override { return {SIM, current}; }
  void setDevice(c10::Device d) const override { uncheckedSetDevice(d); }
  void uncheckedSetDevice(c10::Device d) const noexcept override { current = d.has_index() ? d.index() : current; }
  c10::Device exchangeDevice(c10::Device d) const override { auto old = getDevice(); setDevice(d); return old; }
  c10::Stream getStream(c10::Device d) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, d); }
  c10::Stream getDefaultStream(c10::Device d) const override { return getStream(d); }
  c10::Stream exchangeStream(c10::Stream s) const noexcept override { return s; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard lock(pinned_lock);
    return pinned.count(data);
  }
  void resizePrivateUse1Bytes(const c10::Storage& s, size_t n) const override {
    at::native::resize_bytes_cpu(s.unsafeGetStorageImpl(), n);
  }
};

// Operators.

Tensor on_host(const Tensor& t) {  // the same memory, as a CPU tensor
  if (!t.defined() || !t.is_privateuseone()) return t;
  if (!t.numel()) return at::empty(t.sizes(), t.options().device(at::kCPU));
  return at::from_blob(t.data_ptr(), t.sizes(), t.strides(), [s = t.storage()](void*) {}, t.options().device(at::kCPU));
}

Tensor on_device(const Tensor& t, c10::Device device) {  // a kernel's result, which on a GPU would be there already
  return t.defined() ? t.to(device, t.scalar_type(), /*non_blocking=*/true) : t;
}

// Every operator without a kernel below: check the devices, run the CPU's kernel on views, and move the results back.
void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const size_t n = schema.arguments().size(), first = stack->size() - n;
  std::optional<c10::Device> device;
  std::vector<std::pair<Tensor, Tensor>> pairs;  // each argument, and its view on the host
  bool has_mask = false;
  auto view = [&](const Tensor& t, bool is_index = false) {
    has_mask |= is_index && t.defined() && t.scalar_type() == at::kBool;
    if (!t.defined() || (t.is_cpu() && (is_index || !t.dim()))) return t;
    TORCH_CHECK(!t.is_cpu() && t.device() == device.value_or(t.device()), schema.name(),
                ": expected all tensors to be on the same device, but one is on ", t.device());
    device = t.device();
    return pairs.emplace_back(t, on_host(t)).second;
  };
  for (size_t i = first; i < first + n; i++) {
    auto& arg = (*stack)[i];
    if (arg.isTensor()) {
      arg = view(arg.toTensor());
      if (schema.arguments()[i - first].is_out() && arg.toTensor().is_same(pairs.back().second))
        arg = pairs.back().second = pairs.back().second.clone();  // a kernel may resize it
    } else if (arg.isTensorList()) {
      c10::List<Tensor> views;
      for (const Tensor& t : arg.toTensorVector()) views.push_back(view(t));
      arg = views;
    } else if (arg.isOptionalTensorList()) {
      c10::List<std::optional<Tensor>> views;
      for (const auto& t : arg.toOptionalTensorVector()) views.push_back(t ? view(*t, true) : t);
      arg = views;
    } else if (arg.isDevice()) {
      device = std::exchange(arg, c10::Device(at::kCPU)).toDevice();
    } else {
      TORCH_CHECK(!arg.isGenerator(), schema.name(), ": expected a 'sim' device type for generator but found 'cpu'");
    }
  }
  const auto target = device.value_or(c10::Device(SIM, current));
  const bool is_random = op.hasTag(at::Tag::nondeterministic_seeded);
  auto swap_generators = [&] {  // so that the CPU's kernel draws from this device's generator
    auto host = at::detail::getDefaultCPUGenerator();
    auto& own = generator(target.has_index() ? target.index() : current);
    auto state = host.get_state();
    host.set_state(own.get_state());
    own.set_state(state);
  };
  if (is_random) swap_generators();
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  if (is_random) swap_generators();
  const bool reads_shape = op.hasTag(at::Tag::dynamic_output_shape) && (schema.name() != "aten::index" || has_mask);
  if (op.hasTag(at::Tag::data_dependent_output) || reads_shape) note_host_read();

  for (auto& [own, host] : pairs) {
    if (own.data_ptr() == host.data_ptr()) continue;
    if (own.sizes() != host.sizes()) own.resize_(host.sizes());
    own.copy_(host, /*non_blocking=*/true);
  }
  auto result = [&](const Tensor& t) {
    for (auto& [own, host] : pairs)
      if (host.is_same(t)) return own;
    return on_device(t, target);
  };
  for (size_t i = first; i < stack->size(); i++) {
    auto& out = (*stack)[i];
    if (out.isTensor()) {
      out = result(out.toTensor());
    } else if (out.isTensorList()) {
      c10::List<Tensor> results;
      for (const Tensor& t : out.toTensorVector()) results.push_back(result(t));
      out = results;
    }
  }
}

template <class T> using Maybe = std::optional<T>;
const c10::DispatchKeySet KEYS(c10::DispatchKey::PrivateUse1);

Tensor empty(at::IntArrayRef size, Maybe<at::ScalarType> type, Maybe<at::Layout>, Maybe<at::Device> device, Maybe<bool>,
             Maybe<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &allocator, KEYS, c10::dtype_or_default(type), format);
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, Maybe<at::ScalarType> type, Maybe<at::Layout>,
                     Maybe<at::Device> device, Maybe<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &allocator, KEYS, c10::dtype_or_default(type));
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (!non_blocking && to.is_cpu()) note_host_read();
  if (!non_blocking && from.is_cpu()) note_wait();
  on_host(to).copy_(on_host(from));
  return to;
}

const Tensor& resize(const Tensor& t, at::IntArrayRef size, Maybe<at::MemoryFormat> format) {
  c10::DeviceGuard guard(t.device());
  return at::native::resize_(t, size, format);
}

Tensor convolution(const Tensor& x, const Tensor& w, const Maybe<Tensor>& bias, at::IntArrayRef stride,
                   at::IntArrayRef pad, at::IntArrayRef dilation, bool transposed, at::IntArrayRef extra, int64_t groups) {
  TORCH_CHECK(x.device() == w.device(), "convolution: input on ", x.device(), " and weight on ", w.device());
  auto b = on_host(bias.value_or(Tensor()));
  auto y = at::convolution(on_host(x), on_host(w), b, stride, pad, dilation, transposed, extra, groups);
  return on_device(y, x.device());
}

std::tuple<Tensor, Tensor, Tensor> convolution_backward(
    const Tensor& grad, const Tensor& x, const Tensor& w, at::IntArrayRef stride, at::IntArrayRef pad,
    at::IntArrayRef dilation, bool transposed, at::IntArrayRef extra, int64_t groups, std::array<bool, 3> wanted) {
  auto [dx, dw, db] = at::convolution_backward(on_host(grad), on_host(x), on_host(w), at::IntArrayRef{grad.size(1)},
                                               stride, pad, dilation, transposed, extra, groups, wanted);
  return {on_device(dx, x.device()), on_device(dw, x.device()), on_device(db, x.device())};
}

// So that `Module.to` keeps its parameters, which an optimiser may already hold.
bool can_share(const Tensor& a, const Tensor& b) { return a.layout() == b.layout() && !a.is_meta() && !b.is_meta(); }
TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) { m.impl("_has_compatible_shallow_copy_type", can_share); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("_has_compatible_shallow_copy_type", can_share);
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("_copy_from", copy_from);
  m.impl("resize_", resize);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("unfold", at::native::unfold);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, at::Storage)>(at::native::set_));
  m.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
  m.impl("convolution_overrideable", convolution);
  m.impl("convolution_backward_overrideable", convolution_backward);
}
TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>()); }

// Collectives: gloo's, for contiguous tensors on this device only, as NCCL's are for a GPU.

struct Collectives : c10d::Backend {
  using Work = c10::intrusive_ptr<c10d::Work>;
  c10::intrusive_ptr<c10d::Backend> gloo;
  Collectives(c10::intrusive_ptr<c10d::Backend> inner) : Backend(inner->getRank(), inner->getSize()), gloo(inner) {}
  static std::vector<Tensor> views(std::vector<Tensor> tensors) {
    for (auto& t : tensors) {
      TORCH_CHECK(t.is_privateuseone() && t.is_non_overlapping_and_dense(), "Tensors must be on sim and dense");
      TORCH_CHECK(t.device().index() == own_device, "This rank's device is sim:", own_device, ", not ", t.device());
      t = on_host(t);
    }
    return tensors;
  }
  static inline int own_device = 0;
  const std::string getBackendName() const override { return "simccl"; }
  uint64_t getSequenceNumberForGroup() override { return gloo->getSequenceNumberForGroup(); }
  Work barrier(const c10d::BarrierOptions& o) override { return gloo->barrier(o); }
  Work broadcast(std::vector<Tensor>& t, const c10d::BroadcastOptions& o) override {
    auto v = views(t);
    return gloo->broadcast(v, o);
  }
  Work allreduce(std::vector<Tensor>& t, const c10d::AllreduceOptions& o) override {
    auto v = views(t);
    return gloo->allreduce(v, o);
  }
  Work allgather(std::vector<std::vector<Tensor>>& out, std::vector<Tensor>& in,
                 const c10d::AllgatherOptions& o) override {
    std::vector<std::vector<Tensor>> parts{views(out[0])};
    auto mine = views(in);
    return gloo->allgather(parts, mine, o);
  }
  Work _allgather_base(Tensor& out, Tensor& in, const c10d::AllgatherOptions& o) override {
    auto v = views({out.view(-1), in.view(-1)});
    return gloo->_allgather_base(v[0], v[1], o);
  }
};
}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  m.def("current_device", [] { return int(current); });
  m.def("set_device", [](int device) {
    TORCH_CHECK(0 <= device && device < device_count, "invalid device ordinal ", device);
    current = device;
  });
  m.def("generator", [](int device) { return generator(device); });
  m.def("memory", [](int device) { return std::pair{in_use[device].load(), peak[device].load()}; });
  m.def("reset_peak", [](int device) { peak[device] = in_use[device].load(); });
  m.def("device_count", [] { return device_count; });
  m.def("set_device_count", [](int count) { device_count = std::min(count, MAX_DEVICES); });
  m.def("host_reads", [] { return host_reads.load(); });
  m.def("refuse_waits", [](bool refuses) { refuses_waits = refuses; });
  m.def("collectives", [](c10::intrusive_ptr<c10d::Backend> gloo, int device) -> c10::intrusive_ptr<c10d::Backend> {
    Collectives::own_device = device;
    return c10::make_intrusive<Collectives>(gloo);
  });
}
