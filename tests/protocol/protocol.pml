/* The signals and buffer reuse of one channel, for Spin. test_protocol_model.py runs it.
 * Most inlines have the names of the functions in csrc/protocol/ and csrc/ops/ that they model.
 *
 * Checked: no deadlock; every read sees the data that was meant for it; a put's source is intact
 * until the put lands; and a wait for a message sees that message's own signal.
 *
 * Abstracted away:
 * - Data is a stamp: the number of its step or message, plus 1. Each call divides a slot of the
 *   node ring in its own way, so a write destroys all that other steps have left in that slot.
 * - Memory is sequentially consistent, and a block is one thread. Counts do not wrap. All ranks
 *   make the same calls, so there are no fingerprints, faults or deadlines.
 * - A rank runs without interruption from one signal to the next, unless it has to wait. That hides
 *   no race: the others cannot tell how far it has come, and the run can be as early or as late as
 *   any access in it.
 * - Every put does its worst. It destroys its target as soon as it is posted, but reads its source
 *   and lands only when the receiver's wait for it ends. That covers all delays and all orders.
 *
 * A file that includes this one defines:
 *   RANKS, NODES, NODE_OF  such as 3, 2 and 0, 0, 1. At most 4 ranks.
 *   CALLS, PROGRAM         such as 2 and program[0] = LARGE_PLAN + 1; program[1] = COMBINE + 3.
 * Each name that an #ifdef or #ifndef tests is a mutant.
 */

/* A call is a sum of these and its number of tiles. */
#define PULLED 0      /* A dispatch, a small plan or a maximum. */
#define PUSHED 8      /* A direct dispatch or combine in one node. It has one tile. */
#define LARGE_PLAN 16 /* It has one tile. */
#define WITH_GRADS 32 /* The dispatch returns weight gradients. */
#define COMBINE 64
#define WEIGHTED 128  /* The combine scatters its weights first. */
#define SPLIT 256     /* Its tiles have two tokens, and a step has room for one. */
#define ONE_STEP 512  /* Its one tile is one step. So is that of any direct combine. */
#define MIXED 1024    /* That holds only in node 0, as it may between unequal nodes. */
#define is(flag) (program[call] & (flag))

#ifdef ONE_NODE_SLOT_FEWER
#define NODE_SLOTS 3
#else
#define NODE_SLOTS 4
#endif
#ifdef ONE_LINK_SLOT_FEWER
#define LINK_SLOTS 2
#else
#define LINK_SLOTS 3
#endif
#ifdef ONE_SIGNAL_WORD
#define WORDS 1
#else
#define WORDS 2
#endif
#ifdef NO_PARITY
#define parity 0
#else
#define parity (call % 2)
#endif

#define each(rank) for (rank : 0 .. RANKS - 1)
#define all(test, n) (test(0, n) && test(1 % RANKS, n) && test(2 % RANKS, n) && test(3 % RANKS, n))
#define when(condition, statement) if :: condition -> statement :: else fi
#define pair(a, b) ((a) * RANKS + (b))

/* The topology, which is constant once init has run. */
hidden short program[CALLS];
hidden byte node_of[RANKS] = {NODE_OF};
hidden byte node_sizes[NODES], vias[RANKS * NODES];
#define spans_nodes (NODES > 1)
#define node_size node_sizes[node_of[me]]
#define most_sources ((RANKS + node_size - 1) / node_size)
#define via(rank, node) vias[(rank) * NODES + (node)]
#define here(rank) via(rank, node_of[me])
#define is_neighbour(rank) (rank != me && node_of[rank] == node_of[me])
#define is_source(rank) (rank != me && here(rank) == me)
#define is_forwarder(rank) (rank != me && via(me, node_of[rank]) == rank)
#define is_link(rank) (is_source(rank) || is_forwarder(rank))

/* These are scratch within a d_step. The last three give the assertions their names. */
hidden byte r, sees_its_data, sees_its_signal, source_is_intact;
#define check(name, condition) name = (condition); assert(name)

/* A rendezvous ends the sender's atomic run, and so lets the other processes go first. */
chan turn = [0] of { bit };
active proctype Scheduler() { end: do :: turn ? _ od }
#define yield turn ! 0

/* ---- Within a node. Steps and messages are numbered from 0 in each phase of a call. ---- */

typedef Slot { short stamp; byte writers }
Slot slots[RANKS * NODE_SLOTS];
short signalled[RANKS];
#define slot(at, n) slots[(at) * NODE_SLOTS + (steps + n) % NODE_SLOTS]
#define step_stamp(n) (steps + n + 1)

inline write_slot(at, n) {
  when(slot(at, n).stamp != step_stamp(n), slot(at, n).writers = 0);
  slot(at, n).stamp = step_stamp(n);
  slot(at, n).writers = slot(at, n).writers | 1 << me
}

inline read_slot(at, n, writer) {
  check(sees_its_data, slot(at, n).stamp == step_stamp(n) && (slot(at, n).writers >> writer & 1))
}

inline push(n) { d_step { each(r) { when(is_neighbour(r), write_slot(r, n)) }; skip } }
inline read_pushed(n) { d_step { each(r) { when(is_neighbour(r), read_slot(me, n, r)) }; skip } }

inline signal_node(n) { when(node_size > 1, signalled[me] = step_stamp(n); yield) }

#define has_signalled(rank, n) (!is_neighbour(rank) || signalled[rank] >= step_stamp(n))
inline wait_for_node(n) { all(has_signalled, n) }

/* ---- Between nodes. A message goes from an outbox to the inbox of the same number. ---- */

#define TILE(n) ((messages + n) % LINK_SLOTS)
#define PLAN (3 + parity)
#define GRADS (5 + parity)
#define BARE 7 /* The message is only a signal, and nobody reads this box. */
#define BOXES 8
short inboxes[RANKS * RANKS * BOXES], outboxes[RANKS * RANKS * BOXES];
#define inbox(at, from, box) inboxes[pair(at, from) * BOXES + box]
#define outbox(at, to, box) outboxes[pair(at, to) * BOXES + box]
#define stamp(n) (messages + n + 1)

/* How many messages each rank has posted, and the boxes of the last four on each link. */
short posted[RANKS];
byte boxes[RANKS * RANKS * 4];
#define box_of(from, to, n) boxes[pair(from, to) * 4 + stamp(n) % 4]

/* What each phase sends to `rank`. */
mtype = { Scattered, Totals, Gradients };
#define scattered(n) (is(LARGE_PLAN) -> PLAN : TILE(n))
#define payload(kind, rank, n) (kind == Scattered -> (is_forwarder(rank) -> scattered(n) : BARE) : \
                                (is_source(rank) -> (kind == Totals -> TILE(n) : GRADS) : BARE))

inline post_messages(n, kind) {
  d_step {
    each(r) {
      when(is_link(r), box_of(me, r, n) = payload(kind, r, n); inbox(r, me, box_of(me, r, n)) = 0)
    }
    posted[me] = stamp(n)
  }
  yield
}

inline land(from, n) {
  check(source_is_intact, outbox(from, me, box_of(from, me, n)) == stamp(n));
#ifndef SIGNAL_BEFORE_DATA
  inbox(me, from, box_of(from, me, n)) = stamp(n)
#endif
}

#define has_posted(rank, n) (!is_link(rank) || posted[rank] >= stamp(n))
inline wait_for_messages(n) {
  d_step {
    all(has_posted, n);
    each(r) {
      /* A later message on the same word could pass this one. */
      check(sees_its_signal, !is_link(r) || posted[r] < stamp(n) + WORDS);
      when(is_link(r) && box_of(r, me, n) != BARE, land(r, n))
    }
    skip
  }
}

inline advance(more_steps, more_messages) {
  steps = steps + more_steps;
  messages = messages + more_messages
}

/* ---- Weight gradients. Each tile adds 1 to an area, which so reaches its message's stamp. ---- */

#define grads_of(owner) outbox(here(owner), owner, GRADS)

inline clear_weight_grads() {
  d_step { each(r) { when(here(r) == me, grads_of(r) = stamp(tiles) - tiles * node_size) }; skip }
}

inline collect_weight_grads() {
  signal_node(0);
  wait_for_node(0);
  when(spans_nodes, post_messages(0, Gradients); wait_for_messages(0));
  d_step {
    each(r) { check(sees_its_data, !is_forwarder(r) || inbox(me, r, GRADS) == stamp(0)) }
    check(sees_its_data, grads_of(me) == stamp(0))
  }
  advance(1, 1)
}

/* ---- Scatter. A large plan's own area is the inbox from the rank itself. ---- */

inline stage(n) {
  if
  :: is(PUSHED) -> push(n)
  :: else ->
     d_step {
       each(r) { when(is_forwarder(r), outbox(me, r, scattered(n)) = stamp(n)) }
       if :: is(LARGE_PLAN) -> inbox(me, me, PLAN) = stamp(n) :: else -> write_slot(me, n) fi
     }
  fi
}

inline receive(n) {
  d_step {
    each(r) {
      if
      :: is(LARGE_PLAN) || here(r) != r ->
         check(sees_its_data, inbox(here(r), r, scattered(n)) == stamp(n))
      :: else ->
         when(is(PUSHED) && r != me, read_slot(me, n, r));
         when(!is(PUSHED), read_slot(r, n, r))
      fi;
      when(is(WITH_GRADS), grads_of(r)++)
    }
    skip
  }
}

inline run_scatter() {
  for (step : 0 .. tiles) {
#ifdef SCATTER_WITHOUT_CREDIT
    when(step < tiles, stage(step); post_messages(step, Scattered));
    when(step > 0, wait_for_messages(step - 1); signal_node(step - 1); wait_for_node(step - 1));
#else
    when(spans_nodes && step > 0, wait_for_messages(step - 1); signal_node(step - 1));
    when(step < tiles, stage(step));
    when(step < tiles && !spans_nodes, signal_node(step));
#ifndef CREDIT_WITHOUT_NODE
    when(step > 0, wait_for_node(step - 1));
#endif
    when(spans_nodes && step < tiles, post_messages(step, Scattered));
#ifdef CREDIT_WITHOUT_NODE
    when(step > 0, wait_for_node(step - 1));
#endif
#endif
    when(step > 0, receive(step - 1))
  }
  advance(tiles, tiles)
}

/* ---- Combine. A position is that of ReduceOrder. A step adds up one token, or all. ---- */

typedef Position { byte tile, first }
#define tokens (is(SPLIT) -> 2 : 1)
#define is_for_owners(at) (at.first < tokens)
#define is_one_step (is(ONE_STEP) || (is(MIXED) && node_of[me] == 0))
#define is_last_of_its_kind(at) \
  (is_one_step || at.first + 1 == (is_for_owners(at) -> 1 : most_sources) * tokens)

inline own(n) { pushed.tile = n; pushed.first = 0 }
inline remote(n) { pushed.tile = n; pushed.first = tokens }

inline next() {
  if
  :: is_one_step -> own(1)
  :: !is_last_of_its_kind(pushed) -> pushed.first++
  :: !is_one_step && is_last_of_its_kind(pushed) && is_for_owners(pushed) ->
     if
     :: spans_nodes && pushed.tile + 2 < tiles -> remote(pushed.tile + 2)
     :: else -> own(pushed.tile + 1)
     fi
  :: else ->
     if
     :: pushed.tile > 0 -> own(pushed.tile - 1)
     :: pushed.tile == 0 && tiles > 1 -> remote(1)
     :: else -> own(0)
     fi
  fi
}

inline forward_totals(n) {
  d_step { each(r) { when(is_source(r), outbox(me, r, TILE(n)) = stamp(n)) }; skip }
#ifndef COMBINE_WITHOUT_CREDIT
  when(is_last_of_its_kind(added) && n > 0, wait_for_messages(n - 1));
#endif
  when(is_last_of_its_kind(added), post_messages(n, Totals))
}

inline read_totals(n) {
#ifdef COMBINE_WITHOUT_CREDIT
  when(added.first == 0, wait_for_messages(n));
#else
  when(spans_nodes && n == tiles - 1 && added.first == 0, wait_for_messages(n));
#endif
  d_step {
    each(r) { check(sees_its_data, !is_forwarder(r) || inbox(me, r, TILE(n)) == stamp(n)) }
    skip
  }
}

inline receive_sums(n) {
  wait_for_node(n);
  if
  :: is_for_owners(added) ->
     when(is_one_step && spans_nodes, read_pushed(n); forward_totals(0));
     read_totals(added.tile);
     read_pushed(n)
  :: else -> read_pushed(n); forward_totals(added.tile)
  fi
}

inline reduce_tiles() {
  if :: spans_nodes && !is_one_step -> remote(0) :: else -> own(0) fi;
  step = 0;
  do
  :: when(pushed.tile < tiles, push(step); signal_node(step));
     when(step > 0, receive_sums(step - 1));
     when(pushed.tile == tiles, break);
     added.tile = pushed.tile; added.first = pushed.first;
     next();
     step++
  od;
  advance(step, tiles)
}

proctype Rank(byte me) {
  short call, steps, messages;
  byte tiles, step;
  Position pushed, added;
  atomic {
    for (call : 0 .. CALLS - 1) {
      tiles = program[call] % 8;
      when(is(WITH_GRADS), clear_weight_grads());
      when(!is(COMBINE) || is(WEIGHTED), run_scatter());
      when(is(WITH_GRADS), collect_weight_grads());
      when(is(COMBINE), reduce_tiles())
    }
  }
}

/* The ranks are numbered node by node, and each node deals the remote ranks to its own in turn. */
init {
  byte me, other, first, place;
  atomic {
    d_step { PROGRAM }
    each(me) { node_size++ }
    for (other : 0 .. NODES - 1) {
      each(me) {
        place = me - (node_of[me] > other -> node_sizes[other] : 0);
        via(me, other) = first + place % node_sizes[other];
        when(node_of[me] == other, via(me, other) = me)
      }
      first = first + node_sizes[other]
    }
    each(me) { run Rank(me) }
  }
}
