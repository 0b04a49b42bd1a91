// A small plan, made in one launch with its dispatch.
//
// Teams of one rank cannot wait for each other, so each makes the part of the plan that its own
// channel needs. It numbers all the rank's choices as one piece, and publishes the counts with the
// tickets of its share. Those ride on step 0, as weights do. Every channel then sizes the same
// groups, and assigns the rows of its share of every rank.
#pragma once

#include "csrc/groups.h"

namespace jax_ep {

template <class Team>
class SmallPlan {
 public:
  JAX_EP_WORKER SmallPlan(const Channel<Team>& channel, const Share& share, const PlanCall& call)
      : channel_(channel),
        share_(share),
        call_(call),
        is_misplaced_(is_wanted() && *call.position != channel.control().position) {
    if (is_wanted())
      Team::prefetch(call.ids, sizeof(int32_t) * call.routing.tokens * call.routing.top_k);
  }

  JAX_EP_WORKER bool is_wanted() const { return call_.channels > 0; }

  // What goes before step 0 is sent. False on a fault.
  JAX_EP_WORKER bool open() const {
    if (is_misplaced_) {
      refuse_mesh(channel_, call_);
      return false;
    }
    const int top_k = call_.routing.top_k;
    const PlanArea own = area(channel_.own(), 0);
    Team::number(
        call_.routing.tokens * top_k, call_.experts + 1,
        [&](int choice) { return count_row(call_.ids[choice], call_.experts); },
        [&](int row, int count) { own.counts[row] = count; }, choices(),
        [&](int i) { return choice(i); },
        [&](int i, int row, int place) {
          own.tickets[i] = issue_ticket(call_, choice(i), row, place);
        });
    post_plan(channel_, call_.experts + 1, [&](int lane) { return area(channel_.own(), lane); });
    return true;
  }

  // Makes this channel's part of `row_of`, once step 0 has arrived.
  JAX_EP_WORKER void assign() const {
    const int rank = channel_.rank(), each = choices();
    const Groups made = groups();
    const auto ticket = [&](int i) {
      const Route route = channel_.route(i / each);
      return route.is_excluded() ? kNoTicket : area(route.buffer, route.lane).tickets[i % each];
    };
    const int size = channel_.layout().ranks * each;
    // The first ticket travels while the counts do.
    const uint32_t first = Team::thread() < size ? ticket(Team::thread()) : kNoTicket;
    const int needed = made.size<Team, 1>(rank, [&](int source, int expert, int) -> int {
      const Route route = channel_.route(source);
      return route.is_excluded() ? 0 : area(route.buffer, route.lane).counts[expert];
    });
    if (Team::thread() == 0) memory().needed = needed;
    team_for<Team>(size, [&](int i) {
      const int source = i / each;
      call_.routing.row_of[call_.routing.choice(source, 0) + choice(i % each)] =
          made.row_of(rank, source, 0, i == Team::thread() ? first : ticket(i));
    });
    Team::sync();
  }

  // Writes the rest of the plan, which the dispatch has not had to wait for.
  JAX_EP_WORKER void close(bool ok) const {
    if (__builtin_expect(!ok, false)) clear();
    const Groups made = groups();
    made.label_rows(channel_.index() * Team::size() + Team::thread(),
                    call_.channels * Team::size());
    const bool publishes = channel_.index() == 0;
    if (publishes) {
      const auto own = [&](int row, int) { return ok ? area(channel_.own(), 0).counts[row] : 0; };
      made.publish<Team>(channel_.control().tally, memory().needed, own(call_.experts, 0),
                         count_excluded(channel_, call_, 1, own));
    }
    if (Team::thread() != 0 || (ok && !publishes)) return;
    // Any channel's fault fails the plan. This fence pairs with itself in a channel that has
    // failed: either the publisher sees that fault, or that channel's mark comes after the totals.
    Team::fence();
    if (!ok || channel_.has_failed()) mark_failed(call_);
  }

  // This team's copy. The plan's own is another team's to write.
  JAX_EP_WORKER static Gap* gaps() { return memory().gaps; }

 private:
  struct Memory {
    int32_t needed;
    int32_t totals[kSmallExperts + kMaxRanks], counts[kSmallExperts];
    Gap gaps[kSmallExperts];
  };

  JAX_EP_WORKER static Memory& memory() { return Team::template shared<Memory>(); }
  JAX_EP_WORKER Groups groups() const {
    return {call_, channel_.layout().ranks, 1, memory().totals, memory().counts, gaps()};
  }

  // After a fault, the plan is empty.
  JAX_EP_WORKER void clear() const {
    const Routing& routing = call_.routing;
    team_for<Team>(choices(), [&](int i) {
      routing.rank_of[choice(i)] = -1;
      JAX_EP_ROLLED
      for (int source = 0; source < channel_.layout().ranks; ++source) {
        routing.row_of[routing.choice(source, 0) + choice(i)] = -1;
      }
    });
    team_for<Team>(sizeof(Memory) / sizeof(int32_t),
                   [&](int i) { reinterpret_cast<int32_t*>(&memory())[i] = 0; });
    Team::sync();
  }

  // The share's choices, and the index of each in a [T, K] array.
  JAX_EP_WORKER int choices() const { return share_.size * call_.routing.top_k; }
  JAX_EP_WORKER int choice(int i) const { return share_.choice(i, call_.routing.top_k); }

  JAX_EP_WORKER PlanArea area(std::byte* buffer, int lane) const {
    return {channel_.layout().small_plan(buffer, channel_.index(), channel_.parity(), lane),
            choices()};
  }

  const Channel<Team>& channel_;
  const Share& share_;
  const PlanCall& call_;
  const bool is_misplaced_;
};

// With no dispatch, it is a spreading step of its own.
template <class Team>
JAX_EP_WORKER void run_small_plan(const Group& group, int index, const PlanCall& call) {
  const Share share(group.layout, index, call.routing.tokens);
  const Channel<Team> channel(group, index, call.fingerprint);
  const SmallPlan plan(channel, share, call);
  const Courier courier(channel);
  bool ok = channel.enter(false) && plan.open();
  if (ok) {
    courier.post_hello();
    ok = courier.relay(0, mail_if(true, kPlan)) && channel.wait(0);
  }
  if (ok) plan.assign();
  plan.close(ok);
  if (ok) channel.leave(1);
}

}  // namespace jax_ep
