#include "xla_ffi/decode.h"

#include <algorithm>
#include <limits>
#include <stdexcept>
#include <string>

namespace jax_ep::xla_ffi {
namespace {

using xla::ffi::AnyBuffer;
using xla::ffi::DataType;

void require(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(std::string("malformed call: bad ") + what);
}

int64_t dimension(const AnyBuffer& buffer, size_t axis, const char* name) {
  require(axis < buffer.dimensions().size(), name);
  return buffer.dimensions()[axis];
}

template <class T>
T* data(const AnyBuffer& buffer, DataType type, std::initializer_list<int64_t> shape,
        const char* name) {
  const auto found = buffer.dimensions();
  require(buffer.element_type() == type &&
              std::equal(shape.begin(), shape.end(), found.begin(), found.end()),
          name);
  return static_cast<T*>(buffer.untyped_data());
}

int32_t* ints(const AnyBuffer& buffer, std::initializer_list<int64_t> shape, const char* name) {
  return data<int32_t>(buffer, DataType::S32, shape, name);
}

float* scalars(const AnyBuffer& buffer, const Routing& routing, const char* name) {
  return data<float>(buffer, DataType::F32, {routing.tokens, routing.top_k}, name);
}

Element float_element(DataType type) {
  if (type == DataType::BF16) return Element::kBfloat16;
  if (type == DataType::F16) return Element::kFloat16;
  require(type == DataType::F32, "float type");
  return Element::kFloat32;
}

// `next()` gives the arrays in turn.
template <class Next>
Routing make_routing(Next next, int64_t capacity, const Layout& layout) {
  const AnyBuffer row_of = next(), rank_of = next(), gaps = next();
  const int64_t tokens = dimension(row_of, 1, "row table"),
                top_k = dimension(row_of, 2, "row table");
  const int64_t groups = dimension(gaps, 0, "gaps") - 1;
  require(tokens >= 1 && tokens <= layout.max_tokens, "token count");
  require(top_k >= 1 && top_k <= layout.max_top_k, "top_k");
  require(groups >= 1 && groups <= kMaxExperts, "expert count");
  require(capacity >= 0 && capacity <= std::numeric_limits<int32_t>::max(), "capacity");
  return {static_cast<int>(tokens),
          static_cast<int>(top_k),
          static_cast<int>(groups),
          static_cast<int>(capacity),
          ints(row_of, {layout.ranks, tokens, top_k}, "row table"),
          ints(rank_of, {tokens, top_k}, "rank table"),
          ints(gaps, {groups + 1, 2}, "gaps")};
}

}  // namespace

AnyBuffer Frame::operand() {
  auto buffer = operands_.get<AnyBuffer>(next_operand_++);
  require(buffer.has_value(), "operand count");
  return *buffer;
}

AnyBuffer Frame::result() {
  auto buffer = results_.get<AnyBuffer>(next_result_++);
  require(buffer.has_value(), "result count");
  return **buffer;
}

int64_t Frame::attribute(const char* name) const {
  auto value = attributes_.get<int64_t>(name);
  require(value.has_value(), name);
  return *value;
}

PlanCall decode_plan(Frame& frame, const Layout& layout) {
  PlanCall call{};
  call.routing = make_routing([&] { return frame.result(); }, frame.attribute("capacity"), layout);
  const Routing& routing = call.routing;
  const int groups = routing.local_experts;

  const int64_t experts = frame.attribute("experts"), align = frame.attribute("align");
  require(experts >= 1 && experts <= kMaxExperts, "expert count");
  require(groups == ceil_div<int64_t>(experts, layout.ranks), "expert count");
  require(align >= 1 && align <= std::numeric_limits<int32_t>::max(), "align");
  const int64_t pieces = count_pieces(routing.tokens, routing.top_k);
  require((experts + layout.ranks) * pieces <= kMaxCounts, "number of experts and choices");
  call.experts = static_cast<int>(experts);
  call.align = static_cast<int>(align);

  call.ids = ints(frame.operand(), {routing.tokens, routing.top_k}, "expert ids");
  call.position = ints(frame.operand(), {}, "position");
  call.group_sizes = ints(frame.result(), {groups}, "group_sizes");
  call.counts = ints(frame.result(), {groups}, "counts");
  call.row_expert = ints(frame.result(), {routing.capacity}, "row_expert");
  call.rows_needed = ints(frame.result(), {1}, "rows_needed");
  call.num_dropped = ints(frame.result(), {1}, "num_dropped");
  call.num_invalid = ints(frame.result(), {1}, "num_invalid");
  const int64_t words = plan_scratch_words(layout.ranks, groups, routing.tokens, routing.top_k);
  call.scratch = ints(frame.result(), {words}, "scratch");
  call.fingerprint = make_fingerprint(Operation::kPlan, routing.tokens,
                                      {routing.top_k, routing.capacity, experts, align});
  return call;
}

Routing decode_routing(Frame& frame, const Layout& layout) {
  return make_routing([&] { return frame.operand(); }, frame.attribute("capacity"), layout);
}

DispatchCall decode_dispatch(Frame& frame, const Routing& routing) {
  DispatchCall call{};
  call.routing = routing;
  call.weighted = frame.attribute("weighted");
  call.probed = frame.attribute("probed");
  call.zero_tail = frame.attribute("zero_tail");

  const AnyBuffer x = frame.operand();
  const DataType type = x.element_type();
  const int64_t width = dimension(x, 1, "x");
  const bool plain = !call.weighted && !call.probed;
  call.element = plain ? Element::kByte : float_element(type);
  call.width = plain ? width * xla::ffi::ByteWidth(type) : width;
  require(call.width > 0, "x");

  const bool is_fnuz = type == DataType::F8E4M3FNUZ || type == DataType::F8E5M2FNUZ ||
                       type == DataType::F8E4M3B11FNUZ;
  call.poison = is_fnuz ? 0x80 : kPoison;

  const auto rows = [&](const AnyBuffer& buffer, const char* name) {
    return data<std::byte>(buffer, type, {routing.capacity, width}, name);
  };
  call.x = data<std::byte>(x, type, {routing.tokens, width}, "x");
  if (call.weighted) call.weights = scalars(frame.operand(), routing, "weights");
  if (call.probed) call.probe = rows(frame.operand(), "probe");
  if (call.has_rows()) call.rows = rows(frame.result(), "rows");
  if (call.probed) call.dots = scalars(frame.result(), routing, "dots");
  call.fingerprint = make_fingerprint(Operation::kDispatch, routing.tokens,
                                      {routing.top_k, routing.capacity, width,
                                       static_cast<int64_t>(type), call.weighted, call.probed});
  return call;
}

CombineCall decode_combine(Frame& frame, const Routing& routing) {
  CombineCall call{};
  call.routing = routing;
  call.weighted = frame.attribute("weighted");

  const AnyBuffer rows = frame.operand();
  const DataType type = rows.element_type();
  call.element = float_element(type);
  call.wire = frame.attribute("float_wire") ? Element::kFloat32 : call.element;
  call.width = dimension(rows, 1, "rows");
  require(call.width > 0, "rows");
  call.rows = data<std::byte>(rows, type, {routing.capacity, call.width}, "rows");
  if (call.weighted) call.weights = scalars(frame.operand(), routing, "weights");
  call.y = data<std::byte>(frame.result(), type, {routing.tokens, call.width}, "y");
  call.fingerprint =
      make_fingerprint(Operation::kCombine, routing.tokens,
                       {routing.top_k, routing.capacity, call.width, static_cast<int64_t>(type),
                        static_cast<int64_t>(call.wire), call.weighted});
  return call;
}

}  // namespace jax_ep::xla_ffi
