// The handlers for XLA's CPU platform.
//
// Each call waits on a thread of its own. If it held one of XLA's, this rank could not start a
// collective of XLA's that a peer is already blocked in. The thread is new each time because XLA
// goes on running the program, and may block, on the thread that fulfils the promise.
#include <thread>

#include "xla_ffi/jobs.h"

namespace jax_ep::xla_ffi {
namespace {

namespace ffi = xla::ffi;

template <Target kTarget>
struct Handler {
  static ffi::Future run(int32_t device, ffi::RemainingArgs operands, ffi::RemainingRets results,
                         ffi::Dictionary attributes) {
    ffi::Promise promise;
    ffi::Future future(promise);
    const Job job = make_job(kTarget, device, Frame(operands, results, attributes));
    try {
      std::thread([promise, job]() mutable {
        const ffi::Error error = job(nullptr);
        error.success() ? promise.SetAvailable() : promise.SetError(error);
      }).detach();
    } catch (const std::system_error& failure) {
      promise.SetError(ffi::Error::Internal(std::string("jax_ep: no thread: ") + failure.what()));
    }
    return future;
  }

  static XLA_FFI_Error* call(XLA_FFI_CallFrame* frame) {
    static const auto* handler = ffi::Ffi::Bind()
                                     .Ctx<ffi::DeviceOrdinal>()
                                     .RemainingArgs()
                                     .RemainingRets()
                                     .Attrs()
                                     .To(run)
                                     .release();
    return handler->Call(frame);
  }
};

}  // namespace

std::map<std::string, XLA_FFI_Handler*> handlers() { return name_handlers<Handler>(); }

}  // namespace jax_ep::xla_ffi
