/* The blocks, signals, messages and buffer reuse across nodes, as in csrc/network/. The including
 * file also defines BLOCKS, which is 1 or 2, and WINDOW.
 *
 * Every put does its worst. It destroys its target as soon as a block begins to write the message,
 * as with a mapped peer. But it reads its source, and lands, only when the first of the receiver's
 * waits for it ends. That covers all delays and all orders.
 *
 * Also checked: a put's source is intact until it lands, a wait sees its own message's signal, and
 * an outbox's count of rows is that of one message.
 */
#include "common.pml"

#define DISPATCH 0  /* Also a plan, the router weights or a maximum. */
#define COMBINE 8   /* Also the weights' gradients. */
#define ONE_BLOCK 16
#define blocks (is(ONE_BLOCK) -> 1 : BLOCKS)
#define all_blocks ((1 << blocks) - 1)

#ifdef ONE_NODE_SLOT_FEWER
#define NODE_SLOTS 1
#else
#define NODE_SLOTS 2
#endif
#ifdef TWO_LINK_SLOTS_FEWER
#define LINK_SLOTS (2 * WINDOW - 1)
#else
#define LINK_SLOTS (2 * WINDOW + 1)
#endif
#ifdef ONE_SIGNAL_WORD
#define WORDS 1
#else
#define WORDS LINK_SLOTS
#endif

/* The topology, which is constant once init has run. */
hidden byte node_of[RANKS] = {NODE_OF};
hidden byte node_sizes[NODES], vias[RANKS * NODES];
#define via(rank, node) vias[(rank) * NODES + (node)]
#define here(rank) via(rank, node_of[me])
#define is_neighbour(rank) (rank != me && node_of[rank] == node_of[me])
/* A rank is its own source and its own forwarder, by link 0. */
#define is_source(rank) (here(rank) == me)
#define is_forwarder(rank) (via(me, node_of[rank]) == rank)
#define is_link(rank) (is_source(rank) || is_forwarder(rank))
#define sends_to(rank) (is(COMBINE) -> is_source(rank) : is_forwarder(rank))
#define gets_from(rank) (is(COMBINE) -> is_forwarder(rank) : is_source(rank))

/* ---- Within a node, a block signals the same block of its neighbours. ---- */

Slot slots[RANKS * BLOCKS * NODE_SLOTS];
short signalled[RANKS * BLOCKS];
#define slot(at, n) slots[((at) * BLOCKS + block) * NODE_SLOTS + (steps + n) % NODE_SLOTS]
#define step_stamp(n) (steps + n + 1)

inline signal_node(n) {
  when(node_sizes[node_of[me]] > 1, signalled[me * BLOCKS + block] = step_stamp(n); yield)
}
#define has_signalled(rank, n) \
  (!is_neighbour(rank) || signalled[(rank) * BLOCKS + block] >= step_stamp(n))
inline wait_for_node(n) { all(has_signalled, n) }

/* ---- Messages. That of link 0 is written straight to its inbox. ---- */

Slot inboxes[RANKS * RANKS * LINK_SLOTS], outboxes[RANKS * RANKS * LINK_SLOTS];
short staged[RANKS * BLOCKS], signals[RANKS * RANKS * WORDS], counts[RANKS * RANKS * LINK_SLOTS];
#define stamp_of(n) (messages + n + 1)
#define place(at, peer, n, size) (((at) * RANKS + (peer)) * (size) + (messages + n) % (size))
#define inbox(at, from, n) inboxes[place(at, from, n, LINK_SLOTS)]
#define outbox(at, to, n) outboxes[place(at, to, n, LINK_SLOTS)]
#define count(to, n) counts[place(me, to, n, LINK_SLOTS)]
#define signal(at, from, n) signals[place(at, from, n, WORDS)]

inline write_strip(n) {
  d_step {
    each(r) {
      if
      :: sends_to(r) ->
         check(finds_its_count, count(r, n) == 0 || count(r, n) == stamp_of(n));
         count(r, n) = stamp_of(n);
         if
         :: r == me -> write(inbox(me, me, n), stamp_of(n), block)
         :: else -> write(outbox(me, r, n), stamp_of(n), block); inbox(r, me, n).stamp = 0
         fi
      :: else
      fi
    }
    skip
  }
}

#define wait_for_blocks(n) \
  (staged[me * BLOCKS] >= stamp_of(n) && staged[me * BLOCKS + blocks - 1] >= stamp_of(n))
/* The links are dealt to the blocks, and move on with each tile. */
#define posts(rank, n) (is_link(rank) && (rank + stamp_of(n)) % blocks == block)
#define posts_none(rank, n) (!posts(rank, n))

inline post_messages(n) {
  staged[me * BLOCKS + block] = stamp_of(n);
  when(blocks > 1, yield);
  if
  :: all(posts_none, n)
  :: else ->
#ifndef POST_WITHOUT_BLOCKS
     wait_for_blocks(n);
#endif
     d_step {
       each(r) {
         when(posts(r, n), count(r, n) = 0; signal(r, me, n) = stamp_of(n))
       }
       skip
     }
     yield
  fi
}

inline land(from, n) {
  check(source_is_intact, holds(outbox(from, me, n), stamp_of(n), all_blocks));
#ifndef SIGNAL_BEFORE_DATA
  inbox(me, from, n).stamp = stamp_of(n);
  inbox(me, from, n).writers = all_blocks
#endif
}

#define has_posted(rank, n) (rank == me || !is_link(rank) || signal(me, rank, n) >= stamp_of(n))
inline wait_for_messages(n) {
#ifndef RECEIVE_WITHOUT_BLOCKS
  wait_for_blocks(n);
#endif
  d_step {
    all(has_posted, n);
    each(r) {
      check(sees_its_signal, r == me || !is_link(r) || signal(me, r, n) == stamp_of(n));
      when(r != me && gets_from(r) && inbox(me, r, n).stamp != stamp_of(n), land(r, n))
    }
    skip
  }
}

/* ---- The calls. ---- */

inline send(n) {
  if
  :: is(COMBINE) ->
     d_step { each(r) { when(is_neighbour(r), write(slot(r, n), step_stamp(n), me)) }; skip }
     signal_node(n);
     wait_for_node(n);
     d_step {
       each(r) {
         check(sees_its_data, !is_neighbour(r) || holds(slot(me, n), step_stamp(n), 1 << r))
       }
       skip
     }
  :: else
  fi;
  write_strip(n);
  post_messages(n)
}

inline receive(n) {
  wait_for_messages(n);
#ifndef PULL_WITHOUT_NODE
  when(!is(COMBINE), signal_node(n); wait_for_node(n));
#endif
  d_step {
    each(r) {
      if
      :: !is(COMBINE) -> check(sees_its_data, holds(inbox(here(r), r, n), stamp_of(n), all_blocks))
      :: else ->
         check(sees_its_data, !is_forwarder(r) || holds(inbox(me, r, n), stamp_of(n), all_blocks))
      fi
    }
    skip
  }
}

/* A kernel begins when all blocks of the one before have ended. */
short ended[RANKS * BLOCKS];
#define lag (WINDOW < tiles -> WINDOW : tiles)

proctype Block(byte me; byte block) {
  short call, steps, messages;
  byte tile;
  atomic {
    for (call : 0 .. CALLS - 1) {
      ended[me * BLOCKS] >= call && ended[me * BLOCKS + BLOCKS - 1] >= call;
      if
      :: block < blocks ->
         for (tile : 0 .. tiles + lag - 1) {
#ifdef SEND_WITHOUT_CREDIT
           when(tile < tiles, send(tile));
           when(tile >= lag, receive(tile - lag))
#else
           when(tile >= lag, receive(tile - lag));
           when(tile < tiles, send(tile))
#endif
         }
         steps = steps + tiles
      :: else
      fi;
      messages = messages + tiles;
      ended[me * BLOCKS + block]++
    }
  }
}

/* The ranks are numbered node by node, and each node deals the remote ranks to its own in turn. */
init {
  byte me, other, first, index;
  atomic {
    d_step { PROGRAM }
    each(me) { node_sizes[node_of[me]]++ }
    for (other : 0 .. NODES - 1) {
      each(me) {
        index = me - (node_of[me] > other -> node_sizes[other] : 0);
        via(me, other) = first + index % node_sizes[other];
        when(node_of[me] == other, via(me, other) = me)
      }
      first = first + node_sizes[other]
    }
    each(me) {
      for (index : 0 .. BLOCKS - 1) { run Block(me, index) }
    }
  }
}
