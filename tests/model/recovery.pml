/* A recovery within a node (docs/protocol.md), in sequentially consistent memory.
 *
 * The last rank is replaced by a newcomer, but its old process does not stop. It may stall at any
 * step, and run on at any later time through its old mappings. No news from a host reaches it. In
 * the old group any wait may give up, and a survivor may begin to recover between any two calls.
 * A rank has one block of one thread. Data names the call and the group that it belongs to. The
 * checks:
 * - In the recovered group, every call succeeds with the right sum, and no wait lasts for ever.
 * - In the old group, no call succeeds with a wrong sum, not even in the replaced process.
 *
 * RANKS, CALLS_BEFORE and CALLS_AFTER choose a scenario, and KIND makes all calls of one kind.
 * WEAKEN breaks one safeguard:
 * 1: A survivor clears its scratch in place.
 * 2: A survivor's heap stays on its old backing.
 * 3: Each rank goes on from its own sequence number.
 * 4: A rank makes calls before all have cleared their scratch.
 * 5: A survivor that gives up does not tell the rank that it takes for lost. */

#ifndef RANKS
#define RANKS 2
#endif
#ifndef CALLS_BEFORE
#define CALLS_BEFORE 1
#endif
#ifndef CALLS_AFTER
#define CALLS_AFTER 1
#endif
#ifndef WEAKEN
#define WEAKEN 0
#endif

#define LOST (RANKS - 1)
#define NAN 255

/* The kinds of call. */
#define PACKETS 1
#define IN_PLACE 2 /* Two shots, in the heap. */
#define PULLED 3   /* Two shots, whose results each rank pulls from its peers' scratch. */

/* The backing that this process reaches at a rank's addresses. */
#define BACKING(rank, moves) ((has_recovered && ((moves) || (rank) == LOST)) * RANKS + (rank))
#define SCRATCH(rank) scratch[BACKING(rank, WEAKEN != 1)]
#define HEAP(rank) heap[BACKING(rank, WEAKEN != 2)]

#define FROM(sender) ((call % 2) * RANKS + (sender))
#define DATA (call * 2 + has_recovered)
#define PLAN planned[has_recovered * CALLS_BEFORE + calls_made]

typedef Scratch {
  bit error;
  byte header_stamp[2 * RANKS];
  byte packet_stamp[2 * RANKS];
  byte packet_data[2 * RANKS];
  byte arrivals[RANKS];
  byte result
}

typedef Heap {
  byte input;
  byte output[RANKS] /* A slice for each rank. */
}

/* Each rank's old backing, and then each rank's new one. */
Scratch scratch[2 * RANKS];
Heap heap[2 * RANKS];

/* What the ranks tell each other as they recover. */
byte arrived;
byte latest_call;
byte cleared;

byte planned[CALLS_BEFORE + CALLS_AFTER];

#define EACH_PEER for (p : 0 .. RANKS - 1) { if :: p == r :: else ->
#define END_PEER fi }; p = 0

inline await(condition) {
  atomic {
    if
    :: !ok
    :: ok && (condition)
    :: ok && !(condition) && (SCRATCH(r).error || !has_recovered) -> ok = 0
    fi
  }
}

inline check_headers() {
  EACH_PEER await(SCRATCH(r).header_stamp[FROM(p)] == call) END_PEER
}

inline by_packets() {
  EACH_PEER
    d_step { SCRATCH(p).packet_stamp[FROM(r)] = call; SCRATCH(p).packet_data[FROM(r)] = DATA }
  END_PEER;
  check_headers();
  EACH_PEER
    atomic {
      await(SCRATCH(r).packet_stamp[FROM(p)] == call);
      is_right = is_right && SCRATCH(r).packet_data[FROM(p)] == DATA
    }
  END_PEER
}

inline reduce_slice() {
  sum = DATA;
  EACH_PEER sum = (HEAP(p).input == DATA -> sum : NAN) END_PEER;
  if
  :: PLAN == PULLED -> SCRATCH(r).result = sum
  :: else -> EACH_PEER HEAP(p).output[r] = sum END_PEER
  fi;
  d_step { is_right = sum == DATA; sum = 0 }
}

inline closing_barrier() {
  barriers++;
  EACH_PEER SCRATCH(p).arrivals[r] = barriers END_PEER;
  EACH_PEER
    atomic { await(SCRATCH(r).arrivals[p] >= barriers); ok = ok && !SCRATCH(r).error }
  END_PEER
}

inline in_two_shots() {
  check_headers();
  if
  :: ok ->
     reduce_slice();
     closing_barrier();
     EACH_PEER
       is_right = is_right && (PLAN == PULLED -> SCRATCH(p).result : HEAP(r).output[p]) == DATA
     END_PEER
  :: else
  fi
}

inline tell_every_rank() {
  for (p : 0 .. RANKS - 1) {
    if :: WEAKEN == 5 && p == LOST && r != LOST :: else -> SCRATCH(p).error = 1 fi
  };
  p = 0
}

inline choose_kind() {
#ifdef KIND
  PLAN = KIND
#else
  if :: PLAN = PACKETS :: PLAN = IN_PLACE :: PLAN = PULLED fi
#endif
}

inline make_a_call() {
  atomic {
    if :: PLAN == 0 -> choose_kind() :: else fi;
    call++;
    HEAP(r).input = DATA;
    is_right = 1;
    ok = !SCRATCH(r).error
  };
  if
  :: ok ->
     EACH_PEER SCRATCH(p).header_stamp[FROM(r)] = call END_PEER;
     if :: PLAN == PACKETS -> by_packets() :: else -> in_two_shots() fi
  :: else
  fi;
  if :: !ok -> tell_every_rank() :: else fi;
  d_step {
    assert(ok || !has_recovered);
    assert(!(ok && !is_right && has_recovered));
    assert(!(ok && !is_right && !has_recovered));
    /* The caller has its buffers back. */
    HEAP(r).input = NAN;
    for (p : 0 .. RANKS - 1) { HEAP(r).output[p] = 0 };
    p = 0;
    is_right = 0;
    calls_made++
  }
}

/* Every header and packet looks as if the latest call had written it. */
inline clear_scratch() {
  SCRATCH(r).error = 0;
  SCRATCH(r).result = 0;
  for (p : 0 .. 2 * RANKS - 1) {
    SCRATCH(r).header_stamp[p] = call;
    SCRATCH(r).packet_stamp[p] = call;
    SCRATCH(r).packet_data[p] = 0;
    SCRATCH(r).arrivals[p % RANKS] = 0
  };
  p = 0
}

inline recover() {
  d_step {
    latest_call = (call > latest_call -> call : latest_call);
    arrived++;
    calls_made = 0; barriers = 0; ok = 0
  };
  d_step {
    arrived == RANKS ->
    call = (WEAKEN == 3 -> call : latest_call);
    has_recovered = 1;
    clear_scratch();
    cleared++
  };
  cleared == RANKS || WEAKEN == 4
}

proctype process(byte r; bit is_newcomer) {
  byte call, calls_made, barriers, p, sum;
  bit has_recovered, is_right, ok = 1;
  do
  :: !is_newcomer && ok && calls_made < CALLS_BEFORE -> make_a_call()
  :: is_newcomer || r != LOST -> break
  :: !is_newcomer && r == LOST && !(ok && calls_made < CALLS_BEFORE) -> goto done
  od;
  recover();
  do
  :: calls_made < CALLS_AFTER -> make_a_call()
  :: else -> break
  od;
done:
  skip
}

init {
  byte r;
  atomic {
    for (r : 0 .. RANKS - 1) { run process(r, 0) };
    run process(LOST, 1)
  }
}
