// Chooses the row operations for a dispatch. Each choice is a kernel of its own.
#pragma once

#include "csrc/cuda/arithmetic.cuh"
#include "csrc/cuda/kernels.cuh"

namespace jax_ep::gpu {

template <class Stager, class RowMaker>
struct RowOps : Stager, RowMaker {};

using DispatchKernel = void (*)(Comm, DispatchCall, PlanCall);

enum class Rows {
  kWhole,
  kCopied,
  kWeighted,
  kQuantized,
  kRestored,
  kWeightGrads,
  kFp8WeightGrads
};

inline Rows kind_of_rows(const DispatchCall& call) {
  if (call.element == Element::kByte)
    return WholeParts::can_cut(call) ? Rows::kWhole : Rows::kCopied;
  if (call.wants_weight_grads) return call.fp8.block ? Rows::kFp8WeightGrads : Rows::kWeightGrads;
  return call.quantize ? Rows::kQuantized : call.fp8.block ? Rows::kRestored : Rows::kWeighted;
}

// Returns `use(stager, row_maker)`, for any rows but those with weight gradients.
template <class Use>
DispatchKernel with_row_ops(Element element, Rows rows, Use use) {
  if (rows == Rows::kWhole) return use(CopyStager<WholeParts>(), CopiedRows<WholeParts>());
  if (rows == Rows::kCopied) return use(CopyStager<LeafParts>(), CopiedRows<LeafParts>());
  return with_float(element, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    if (rows == Rows::kQuantized) return use(CastStager<T>(), CopiedRows<LeafParts>());
    if (rows == Rows::kRestored) return use(CastStager<T>(), WeightedRows<T, Scaled>());
    return use(CopyStager<LeafParts>(), WeightedRows<T, Floats<T>>());
  });
}

// Does the same for any rows.
template <class Use>
DispatchKernel with_any_row_ops(Element element, Rows rows, Use use) {
  if (rows < Rows::kWeightGrads) return with_row_ops(element, rows, use);
  return with_float(element, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    if (rows == Rows::kFp8WeightGrads) return use(CastStager<T>(), WeightGradRows<T, Scaled>());
    return use(CopyStager<LeafParts>(), WeightGradRows<T, Floats<T>>());
  });
}

// Loads every kernel that `choose(element, rows)` can give.
template <class Choose>
void preload_all(Choose choose) {
  for (Element element : {Element::kBfloat16, Element::kFloat16, Element::kFloat32}) {
    for (Rows rows : {Rows::kWhole, Rows::kCopied, Rows::kWeighted, Rows::kWeightGrads,
                      Rows::kQuantized, Rows::kRestored, Rows::kFp8WeightGrads}) {
      preload(choose(element, rows));
    }
  }
}

}  // namespace jax_ep::gpu
