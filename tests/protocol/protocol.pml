/* The signalling and buffer reuse of one channel, for Spin. tests/protocol/test_protocol_model.py runs it.
 *
 * Modelled: ranks in nodes, all making the same calls; the phases of scatter and reduce steps;
 * the ring of slots; the areas that alternate with a call's parity; and puts with a signal, which
 * land at any later time and in any order.
 *
 * Checked: no deadlock; every read sees its own stamp; a put's source is intact until the put
 * lands; no signal word moves backwards, or has two puts on their way to it.
 *
 * Abstracted away:
 * - Data is the stamp (step + 1) that it goes with. Dispatch and combine cut up a slot differently,
 *   so a write to a slot is taken to destroy all that other steps have left anywhere in it.
 * - Memory is sequentially consistent and a team is one thread. There are no faults or deadlines.
 * - An action is atomic. It is waits, then accesses, then signals, and never an access after a
 *   signal. So it can be as early as its first access or as late as its last, and hides no race.
 * - A put reads its source, lands and signals at one instant, and a rank signals its whole node at
 *   one instant. A signal that comes sooner only allows more, and a waiter may always be slow.
 * - With ONE_SLOW_LINK, the puts from one rank to one other take time and the rest land at once.
 *   Every link is tried. A race is between two accesses, and only one of them has to be late.
 *
 * A file that includes this one defines:
 *   RANKS, NODES, NODE_OF  such as 3, 2 and 0, 0, 1. At most 4 ranks.
 *   PROGRAM                such as add(PLAN); add(COMBINE + WEIGHTED + 7). Under 255 steps in all.
 *   ONE_SLOW_LINK          0 or 1.
 * The mutants are -DBARE_SIGNAL, -DONE_SLOT_FEWER, -DONE_TILE_WORD and -DNO_SIDE_PARITY.
 */

/* A call is a sum of these and its number of tiles. */
#define DISPATCH 0
#define COMBINE 16
#define WEIGHTED 32 /* Its side data is router weights, or a small plan. */
#define WITH_GRADS 64   /* A dispatch that returns weight gradients. */
#define PLANNED 128 /* Channel 0 of a dispatch with a large plan, which it reads before step 1. */
#define PLAN 32     /* Side data and no tiles. */
#define has_side is(WEIGHTED + PLANNED)
#define is(flag) (call & (flag))
#define tiles (call % 16)
#define scatters_tiles (tiles > 0 && !is(COMBINE))

#if NODES > 1
#define LAG 1
#else
#define LAG 0
#endif
#ifdef ONE_SLOT_FEWER
#define SLOTS (2 * LAG + 3)
#else
#define SLOTS (2 * LAG + 4)
#endif

/* Messages go in boxes: one for each parity, or for a tile one for each slot. */
#define HANDSHAKE 0
#define SIDE 2
#define GRADS 4
#define TILE 6
#define BOXES 12
#define box_for(message) (message + (message == TILE -> step % SLOTS : parity))
#ifdef ONE_TILE_WORD
#define word_of(box) (box < TILE -> box : TILE)
#else
#define word_of(box) (box)
#endif
#ifdef NO_SIDE_PARITY
#define area_of(box) (box == SIDE + 1 -> SIDE : box)
#else
#define area_of(box) (box)
#endif

#define each(rank) for (rank : 0 .. RANKS - 1)
#define all(test) (test(0) && test(1 % RANKS) && test(2 % RANKS) && test(3 % RANKS))
#define when(condition, statement) if :: condition -> statement :: else fi
#define pair(a, b) ((a) * RANKS + (b))
#define via(rank, node) vias[(rank) * NODES + (node)]
#define here(rank) via(rank, node_of[me])
#define is_neighbour(rank) (rank != me && node_of[rank] == node_of[me])
#define is_source(rank) (rank != me && here(rank) == me)
#define is_forwarder(rank) (rank != me && via(me, node_of[rank]) == rank)

/* An action is a phase or a part of one. Each rank's are listed beforehand, so that a rank's state
 * is only `next`, its place in the list. */
mtype = { Done, Handshake, Share, Post, Stage, Relay, Meet, Receive, Send, Forward, Collect };
#define FIELDS 6
#define action actions[next]
#define peer actions[next + 1]
#define step actions[next + 2]
#define call actions[next + 3]
#define first actions[next + 4] /* The call's first step. */
#define parity actions[next + 5]
#define stamp (step + 1)
#define is_first (step == first)

/* Constant once init has run. */
hidden byte node_of[RANKS] = {NODE_OF};
hidden byte node_size[NODES], place[RANKS], vias[RANKS * NODES], program[255], calls;
hidden byte actions[30000];
/* Scratch within a d_step. The last three give the assertions their names. */
hidden byte r, s, posted, sees_its_stamp, source_is_intact, word_moves_forward;

/* Each rank's memory. A slot has a section for each pair of ranks: whom it is for, and who from. */
typedef Slot { byte mark; unsigned sections : 16 }
typedef WeightGrads { byte mark, writes }
Slot slots[RANKS * SLOTS];
WeightGrads grad_areas[RANKS * RANKS * 2];
byte areas[RANKS * RANKS * TILE], words[RANKS * RANKS * BOXES], signalled[RANKS];
#define slot(at, n) slots[(at) * SLOTS + (n) % SLOTS]
#define grads(at, owner, copy) grad_areas[pair(at, owner) * 2 + (copy)]
#define area(at, from, box) areas[pair(at, from) * TILE + area_of(box)]
#define word(at, from, box) words[pair(at, from) * BOXES + word_of(box)]
#define holds(at, n, to, from) \
  (slot(at, n).mark == n + 1 && (slot(at, n).sections >> pair(to, from) & 1))

#define expect(condition) sees_its_stamp = (condition); assert(sees_its_stamp)

inline write(at, n, to, from) {
  when(slot(at, n).mark != n + 1, slot(at, n).sections = 0);
  slot(at, n).mark = n + 1;
  slot(at, n).sections = slot(at, n).sections | 1 << pair(to, from)
}

/* The network: the stamp of each put that is on its way, or 0. */
byte flights[RANKS * RANKS * BOXES];
bit is_slow[RANKS * RANKS];
#define flight(from, to, box) flights[pair(from, to) * BOXES + box]

inline land(from, to, box) {
  s = flight(from, to, box);
  flight(from, to, box) = 0;
  if
  :: box >= TILE -> source_is_intact = holds(from, s - 1, to, from); write(to, s - 1, to, from)
  :: else ->
     source_is_intact = s == (box < GRADS -> area(from, from, box) : grads(from, to, box % 2).mark);
     area(to, from, box) = s
  fi;
  assert(source_is_intact);
  word_moves_forward = word(to, from, box) <= s;
  assert(word_moves_forward);
  word(to, from, box) = s
}

inline put(message, receiver) {
  posted = box_for(message);
  word_moves_forward = flight(me, receiver, posted) == 0;
  assert(word_moves_forward);
  flight(me, receiver, posted) = stamp;
#ifdef BARE_SIGNAL
  word(receiver, me, posted) = stamp; /* It has overtaken the data. */
#endif
  when(!is_slow[pair(me, receiver)], land(me, receiver, posted))
}

#define may_land(box) :: flight(sender, target, box) -> chosen = box
proctype Link(byte sender, target) {
  byte chosen;
end:
  do
  :: atomic {
       if
       may_land(0) may_land(1) may_land(2) may_land(3) may_land(4) may_land(5)
       may_land(6) may_land(7) may_land(8) may_land(9) may_land(10) may_land(11)
       fi;
       d_step { land(sender, target, chosen); chosen = 0 }
     }
  od
}

/* What a rank waits for. */
#define arrived(message, from) (word(me, from, box_for(message)) >= stamp)
#define has_signalled(rank) (!is_neighbour(rank) || signalled[rank] >= stamp)
#define has_sent(rank) (!is_source(rank) || (!scatters_tiles || arrived(TILE, rank)) && \
  (!is_first || arrived(HANDSHAKE, rank) && (!has_side || arrived(SIDE, rank))))
#define has_replied(rank) \
  (!is_forwarder(rank) || (is(WITH_GRADS) -> arrived(GRADS, rank) : arrived(TILE, rank)))

/* Weight gradients are zeroed with the stamp of the step that returns them, and their writes are
   counted. */
#define grads_stamp (first + tiles + 1)
#define grads_of(owner) grads(here(owner), owner, parity)
#define has_all_grads(owner) \
  (grads_of(owner).mark == grads_stamp && grads_of(owner).writes == tiles * node_size[node_of[me]])

/* Within a node, a call's fingerprint goes with its first signal. */
inline signal_node() {
  each(r) { when(is_first && is_neighbour(r), area(r, me, box_for(HANDSHAKE)) = stamp) }
  word_moves_forward = signalled[me] < stamp;
  assert(word_moves_forward);
  signalled[me] = stamp
}

/* In every phase C, so from the first moment that the call may read side data until the last. */
inline read_side() {
  each(r) {
    expect(!is_first || !is_neighbour(r) || area(me, r, box_for(HANDSHAKE)) == stamp);
    expect(!has_side || area(here(r), r, box_for(SIDE)) == first + 1)
  }
}

/* A scatter step. Phase A is the first three of these, B is `relay` and C is `receive`. */
inline announce(message) {
  area(me, me, box_for(message)) = stamp;
  each(r) { when(is_forwarder(r), put(message, r)) }
}

inline post() { write(me, step, peer, me); put(TILE, peer) }

inline stage() {
  write(me, step, me, me);
  each(r) {
    when(is_first && is(WITH_GRADS) && here(r) == me,
         grads_of(r).mark = grads_stamp; grads_of(r).writes = 0)
  }
}

inline relay() {
  each(r) { expect(!is_first || !is_source(r) || area(me, r, box_for(HANDSHAKE)) == stamp) }
  signal_node()
}

inline receive() {
  read_side();
  each(r) {
    expect(!scatters_tiles || holds(here(r), step, here(r), r));
    when(is(WITH_GRADS), expect(grads_of(r).mark == grads_stamp); grads_of(r).writes++)
  }
}

/* A reduce step. Phase A is `send`, B is `forward` for each source and C is `collect`. */
inline send() {
  each(r) { when(is(COMBINE) && here(r) != me, write(here(r), step, r, me)) }
  signal_node()
}

inline forward() {
  if
  :: is(WITH_GRADS) -> expect(has_all_grads(peer)); put(GRADS, peer)
  :: else -> each(r) { expect(!is_neighbour(r) || holds(me, step, peer, r)) }; post()
  fi
}

inline collect() {
  read_side();
  each(r) {
    if
    :: is(WITH_GRADS) ->
       expect(has_all_grads(me) && (!is_forwarder(r) || area(me, r, box_for(GRADS)) == stamp))
    :: else -> expect(!is_neighbour(r) && !is_forwarder(r) || holds(me, step, me, r))
    fi
  }
}

#define on(kind, ready, body) :: d_step { action == kind && ready -> body; next = next + FIELDS }
proctype Rank(byte me; short next) {
  do
  on(Handshake, true, announce(HANDSHAKE))
  on(Share, true, announce(SIDE))
  on(Post, true, post())
  on(Stage, true, stage())
  on(Relay, all(has_sent), relay())
  on(Meet, all(has_signalled), read_side())
  on(Receive, all(has_signalled), receive())
  on(Send, true, send())
  on(Forward, all(has_signalled), forward())
  on(Collect, all(has_signalled) && all(has_replied), collect())
  :: action == Done -> break
  od
}

/* The order of a rank's actions. */
inline add(kind) { program[calls] = kind; calls++ }
inline list(wanted, kind) {
  when(wanted, action = kind; next = next + FIELDS;
       for (field : 1 .. FIELDS - 1) { actions[next + field] = actions[next + field - FIELDS] })
}

/* Lists a run of `steps` steps from `base`. A PLANNED call relays step 0 as soon as it is sent. */
#define ahead (!reduces && is(PLANNED))
inline pipeline() {
  for (i : 0 .. steps + LAG) {
    step = base + i;
    list(i < steps && !reduces && is_first && LAG, Handshake);
    list(i < steps && !reduces && is_first && has_side, Share);
    each(r) { peer = r; list(i < steps && !reduces && scatters_tiles && is_forwarder(r), Post) }
    list(i < steps && (reduces || scatters_tiles), (reduces -> Send : Stage));
    list(ahead && i == 0, Relay);
    list(ahead && i == 0, Meet);
    if
    :: LAG + ahead <= i && i < steps + LAG ->
       step = base + i - LAG;
       list(!reduces, Relay);
       each(r) { peer = r; list(reduces && is_source(r), Forward) }
    :: else
    fi;
    when(i > LAG, step = base + i - LAG - 1; list(true, (reduces -> Collect : Receive)))
  }
  base = base + steps
}

/* A call is a run of scatter steps and then a run of reduce steps. Either may be empty. */
inline list_calls() {
  base = 0;
  for (s : 0 .. calls - 1) {
    call = program[s]; parity = s % 2; first = base;
    for (reduces : 0 .. 1) {
      steps = (reduces -> (is(COMBINE) -> tiles : is(WITH_GRADS) != 0)
                        : (scatters_tiles -> tiles : LAG || has_side));
      pipeline()
    }
  }
  list(true, Done)
}

init {
  byte me, other, base, steps, reduces, i, field, slow_links;
  short start, next;
  atomic {
    d_step {
      PROGRAM;
      each(r) { place[r] = node_size[node_of[r]]; node_size[node_of[r]]++ }
      each(r) {
        each(s) { when(place[s] == place[r] % node_size[node_of[s]], via(r, node_of[s]) = s) }
      }
      skip
    }
    each(me) { d_step { start = next; list_calls() }; run Rank(me, start) }
    each(me) {
      each(other) {
        if
        :: (is_forwarder(other) || is_source(other)) && !(ONE_SLOW_LINK && slow_links) ->
           slow_links++; is_slow[pair(me, other)] = true; run Link(me, other)
        :: !is_forwarder(other) && !is_source(other) || ONE_SLOW_LINK
        fi
      }
    }
  }
}
