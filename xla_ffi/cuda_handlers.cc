// The handlers for XLA's GPU platform. They only queue kernels, so XLA may capture them in a graph.
#include "xla_ffi/jobs.h"

namespace jax_ep::xla_ffi {
namespace {

namespace ffi = xla::ffi;

template <Target kTarget>
struct Handler {
  static ffi::Error run(backend::Stream stream, int32_t device, ffi::RemainingArgs operands,
                        ffi::RemainingRets results, ffi::Dictionary attributes) {
    return make_job(kTarget, device, Frame(operands, results, attributes))(stream);
  }

  static XLA_FFI_Error* call(XLA_FFI_CallFrame* frame) {
    static const auto* handler = ffi::Ffi::Bind()
                                     .Ctx<ffi::PlatformStream<backend::Stream>>()
                                     .Ctx<ffi::DeviceOrdinal>()
                                     .RemainingArgs()
                                     .RemainingRets()
                                     .Attrs()
                                     .To(run, {ffi::Traits::kCmdBufferCompatible})
                                     .release();
    return handler->Call(frame);
  }
};

}  // namespace

std::map<std::string, XLA_FFI_Handler*> handlers() { return name_handlers<Handler>(); }

}  // namespace jax_ep::xla_ffi
