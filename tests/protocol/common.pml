/* What the two models share. test_protocol_model.py runs them under Spin. Most inlines have the
 * names of the functions in csrc/ that they model.
 *
 * Checked: no deadlock, and every read sees the data that was meant for it.
 *
 * Abstracted away:
 * - Data is a stamp: the number of its step or message, plus 1. Each call divides a slot in its own
 *   way, so a write destroys all that other steps have left in that slot.
 * - Memory is sequentially consistent, and a block is one thread. Counts do not wrap. All ranks
 *   make the same calls, so there are no fingerprints, faults or deadlines.
 * - A block runs without interruption from one signal to the next, unless it has to wait. That hides
 *   no race: the others cannot tell how far it has come, and the run can be as early or as late as
 *   any access in it.
 *
 * A file that includes a model defines:
 *   RANKS, NODES, NODE_OF  such as 3, 2 and 0, 0, 1. At most 4 ranks.
 *   CALLS, PROGRAM         such as 2 and program[0] = DISPATCH + 1; program[1] = COMBINE + 3.
 * A call is the sum of its number of tiles and some flags. Each name that an #ifdef or #ifndef tests
 * is a mutant.
 */
hidden short program[CALLS];
#define is(flag) (program[call] & (flag))
#define tiles (program[call] % 8)

#define each(rank) for (rank : 0 .. RANKS - 1)
#define all(test, n) (test(0, n) && test(1 % RANKS, n) && test(2 % RANKS, n) && test(3 % RANKS, n))
#define when(condition, statement) if :: condition -> statement :: else fi

/* These are scratch within a d_step. All but the first give the assertions their names. */
hidden byte r, sees_its_data, sees_its_signal, source_is_intact, finds_its_count;
#define check(name, condition) name = (condition); assert(name)

/* A rendezvous ends the sender's atomic run, and so lets the other processes go first. */
chan turn = [0] of { bit };
active proctype Scheduler() { end: do :: turn ? _ od }
#define yield turn ! 0

typedef Slot { short stamp; byte writers }

inline write(to, value, writer) {
  when(to.stamp != value, to.writers = 0);
  to.stamp = value;
  to.writers = to.writers | 1 << writer
}
#define holds(from, value, wanted) (from.stamp == value && (from.writers & (wanted)) == (wanted))
