/* The protocol within a node (docs/protocol.md), in sequentially consistent memory.
 *
 * A rank has two blocks of one thread, and each block one packet. Data is the number of the
 * call that it belongs to. The checks:
 * - A call succeeds only if the ranks agreed on it, its output is right, and none has failed before.
 * - No peer touches the buffers of a call that has succeeded.
 * - Where time-outs are off, no wait lasts for ever and agreeing ranks never fail.
 *
 * RANKS, CALLS, ONE_BLOCK, STAGING, OVERWRITES, REGISTERED, FUSED, EXPERTS, PINNED, WRAP, MISMATCH
 * and TIME_OUTS choose a scenario. WEAKEN breaks the rule of that number, or:
 *  8: No barrier follows the pushes.
 *  9: An owner passes on a sum that it could not finish.
 * 10: Without pushes, no barrier comes between the rounds.
 * 11: A block goes by its own look at a registration, and not by the header.
 * 12: A block passes on the statistics of an unfinished sum.
 * 13: The opening barrier is counted only by a block that arrives at it.
 * 14: A failed all-reduce poisons the place where it would have left a fused call's sum.
 * 15: A dispatch does not re-stamp the packet of a token that it leaves out.
 * 16: Under `pinned`, a rank that gives up does not note that in the Control on its device.
 * 17: Under `pinned`, a block that gives up tells only the Boards of its own index. */

#ifndef RANKS
#define RANKS 2
#endif
#ifndef WEAKEN
#define WEAKEN 0
#endif
#ifndef MISMATCH
#define MISMATCH 0
#endif
#ifndef OVERWRITES /* Results replace the pushed inputs. */
#define OVERWRITES 0
#endif
#ifndef PINNED /* Each block has a Board, and a rank a second Control. */
#define PINNED 0
#endif
#ifndef FIRST_GIVES_UP /* Only rank 0 times out, which leaves out mirror images. */
#define FIRST_GIVES_UP 0
#endif
#ifndef TIME_OUTS
#define TIME_OUTS 0
#endif

/* The bits of a call's kind, on which ranks must agree. */
#define WIDE 1
#define TWO_SHOT 2
#define TAG 4
#define TWO_STEPS 8 /* Packets of one block, whose second packet is for its result. */
/* The fused call. By packets, two blocks share a row, and one block has a second kernel. In two
 * shots, all ranks pull. */
#define NORMS 16
/* A dispatch by packets, of one block. Its first packet says whether the second follows. In two
 * shots a dispatch is a call in which all ranks pull, and a combine one in which none does. */
#define ROUTES 32

/* The bits of how a rank stages. */
#define PUSHES 1
#define PULLS 2

#define NAN 255
#define PERIOD 8 /* Of the stamp: four times a sender's packets. */
#define STEP 4   /* What the blocks of a call add to the counter together. */
#define EVERY_RANK ((1 << RANKS) - 1)

#define GRID(of) (((of) & WIDE) + 1)
#define PACKETS(of) (((of) & TWO_SHOT) -> 0 : (((of) & (TWO_STEPS | ROUTES)) -> 2 : GRID(of)))
#define PARITY (WEAKEN == 2 -> 0 : stamp % 2)
#define BLOCK(r) ((r) * 2 + b)
#define MAY_TIME_OUT (time_outs < TIME_OUTS && (r == 0 || !FIRST_GIVES_UP))
#define BOARDS (PINNED + 1)
#define ERROR(r, board) error[(r) * BOARDS + (board) % BOARDS]
#define HEADER(r, sender) (((r) * 2 + PARITY) * RANKS + (sender))
#define PACKET(r, sender, index) (HEADER(r, sender) * 2 + (index))
#define FLAG(r, sender) (BLOCK(r) * RANKS + (sender))
/* A block's place in a section of a staging area. It changes with the grid. */
#define PLACE(r, other) (((r) * RANKS + (other)) * 2 + (b ^ (shape & WIDE)))
#define RESULTS(r, reader) PLACE(r, (OVERWRITES -> reader : r))
#define INPUT_OF(round) (call[r] * 4 + (round) - 1)
#define RESULT_OF(round) (call[r] * 4 + (round) + 1)

/* What ranks share. */
byte header_stamp[RANKS * 2 * RANKS];
byte header_kind[RANKS * 2 * RANKS];
byte header_staged[RANKS * 2 * RANKS];
byte packet_stamp[RANKS * 2 * RANKS * 2];
byte packet_data[RANKS * 2 * RANKS * 2];
byte arrivals[RANKS * 2 * RANKS];
bit error[RANKS * BOARDS];
byte input[RANKS * 2];
byte staged[RANKS * RANKS * 2];
byte output[RANKS * 2]; /* A bit for each rank that has written its slice, and rightly. */

/* A rank's own. */
byte counter[RANKS * 2];
byte call[RANKS];
byte kind[RANKS];
byte stages[RANKS];
bit launched[RANKS * 2];
byte running[RANKS];
bit has_failed[RANKS];
bit error_on_device[RANKS]; /* Only under `pinned`. */

/* For the checks, and for choosing calls alike. */
bit is_wrong[RANKS];
bit failed_before[RANKS];
byte succeeded[RANKS];
byte planned[CALLS + 1];
byte started[CALLS + 1];
byte odd_call;
byte time_outs;

inline choose_kind(choice) {
#if defined(EXPERTS) && defined(WRAP)
  choice = ROUTES
#elif defined(EXPERTS)
  if :: choice = ROUTES :: choice = WIDE :: choice = TWO_SHOT :: choice = NORMS | TWO_SHOT fi
#elif defined(WRAP)
  /* The second block and packet lie idle for a whole period of the stamp. */
  if
  :: call[r] % PERIOD == 1 -> if :: choice = WIDE :: choice = WIDE | TWO_SHOT :: choice = TWO_STEPS fi
  :: else -> choice = 0
  fi
#elif defined(FUSED) && defined(ONE_BLOCK)
  if :: choice = NORMS :: choice = NORMS | TWO_SHOT fi
#elif defined(FUSED)
  if :: choice = NORMS :: choice = NORMS | WIDE :: choice = NORMS | TWO_SHOT :: choice = NORMS | WIDE | TWO_SHOT fi
#elif defined(REGISTERED)
  choice = WIDE | TWO_SHOT
#elif defined(ONE_BLOCK)
  if :: choice = 0 :: choice = TWO_SHOT :: choice = TWO_STEPS fi
#else
  if
  :: choice = 0 :: choice = WIDE :: choice = TWO_SHOT :: choice = WIDE | TWO_SHOT
  :: choice = TWO_STEPS
  fi
#endif
}

inline launch() {
  call[r]++;
  if :: started[call[r]] == 0 -> choose_kind(planned[call[r]]) :: else fi;
  if
  :: kind[r] = planned[call[r]]
  :: MISMATCH && odd_call == 0 && r == 1 -> odd_call = call[r];
     if
     :: kind[r] = (planned[call[r]] & ~(TWO_STEPS | ROUTES)) ^ WIDE
     :: kind[r] = (planned[call[r]] & ~(TWO_STEPS | ROUTES)) ^ TWO_SHOT
     :: kind[r] = planned[call[r]] ^ TAG
     fi
  fi;
  started[call[r]]++;
  if :: started[call[r]] == RANKS -> planned[call[r]] = 0 :: else fi;
  stages[r] = 0;
#ifdef STAGING
  if
  :: (kind[r] & TWO_SHOT) && r == 0 -> stages[r] = PUSHES | PULLS
#ifdef ONE_BLOCK /* Two blocks would have too many states. */
  :: (kind[r] & TWO_SHOT) && r == 0 -> stages[r] = PUSHES
  :: (kind[r] & TWO_SHOT) && r == 1 -> stages[r] = PULLS
#endif
  :: skip
  fi;
#endif
  if :: (kind[r] & TWO_SHOT) && (kind[r] & NORMS) -> stages[r] = stages[r] | PULLS :: else fi;
  input[r * 2] = call[r];
  input[r * 2 + 1] = call[r];
  launched[r * 2] = 1;
  launched[r * 2 + 1] = kind[r] & WIDE;
  running[r] = GRID(kind[r])
}

inline end_call() {
  if
  :: has_failed[r] -> assert(MISMATCH || TIME_OUTS); failed_before[r] = 1
  :: else ->
     assert(!is_wrong[r] && odd_call != call[r] && !failed_before[r]);
     succeeded[r] = call[r]
  fi;
  has_failed[r] = 0;
  is_wrong[r] = 0;
  input[r * 2] = 0;
  input[r * 2 + 1] = 0
}

inline await(condition) {
  atomic {
    if
    :: !ok
    :: ok && (condition)
    :: ok && !(condition) && ERROR(r, 0) -> ok = 0
    :: ok && !(condition) && !ERROR(r, 0) && MAY_TIME_OUT -> time_outs++; ok = 0
    fi
  }
}

#define EACH_PEER for (p : 0 .. RANKS - 1) { if :: p == r :: else ->
#define END_PEER fi }; p = 0

inline open_call() {
#ifdef REGISTERED
  d_step { header_stamp[HEADER(r, r)] = stamp; header_staged[HEADER(r, r)] = staging };
#endif
  EACH_PEER
    d_step {
      header_stamp[HEADER(p, r)] = stamp;
      header_kind[HEADER(p, r)] = shape;
      header_staged[HEADER(p, r)] = staging
    };
    if
    :: WEAKEN != 4 && stamp / 2 % 2 >= PACKETS(shape) ->
       d_step { packet_stamp[PACKET(r, p, stamp / 2 % 2)] = stamp; packet_data[PACKET(r, p, stamp / 2 % 2)] = 0 }
    :: else
    fi
  END_PEER
}

inline check_headers() {
  EACH_PEER
    atomic {
      await(header_stamp[HEADER(r, p)] == stamp);
      ok = ok && (header_kind[HEADER(r, p)] == shape || (WEAKEN == 3 && b == 1));
      pushing = pushing | (ok && (header_staged[HEADER(r, p)] & PUSHES)) << p;
      pulling = pulling | (ok && (header_staged[HEADER(r, p)] & PULLS)) << p
    }
  END_PEER
}

inline next_barrier() {
  barriers = (WEAKEN == 5 -> stamp : barriers + 1)
}

inline arrive() {
  EACH_PEER
    arrivals[FLAG(p, r)] = barriers
  END_PEER
}

inline await_arrivals() {
  EACH_PEER
    atomic {
      await(arrivals[FLAG(r, p)] >= barriers);
      ok = ok && (WEAKEN == 6 || !ERROR(r, b))
    }
  END_PEER
}

inline send_packets(index, is_whole) {
  EACH_PEER
    d_step {
      packet_stamp[PACKET(p, r, index)] = stamp;
      packet_data[PACKET(p, r, index)] = call[r] * is_whole
    }
  END_PEER
}

inline receive_packets(index) {
  EACH_PEER
    atomic {
      await(packet_stamp[PACKET(r, p, index)] == stamp);
      is_wrong[r] = is_wrong[r] || (ok && packet_data[PACKET(r, p, index)] != call[r])
    }
  END_PEER
}

inline by_packets() {
  send_packets(b, 1);
  check_headers();
  receive_packets(b)
}

inline in_two_steps() {
  by_packets();
  if :: ok || WEAKEN == 9 -> send_packets(1, ok) :: else fi;
  receive_packets(1)
}

inline dispatch_by_packets() {
  EACH_PEER
    atomic {
      if :: is_sent = 1 :: is_sent = 0 fi;
      packet_stamp[PACKET(p, r, 0)] = stamp;
      packet_data[PACKET(p, r, 0)] = call[r] * is_sent
    };
    d_step {
      if
      :: is_sent || (stamp / 2 % 2 == 1 && WEAKEN != 15) ->
         packet_stamp[PACKET(p, r, 1)] = stamp; packet_data[PACKET(p, r, 1)] = call[r] * is_sent
      :: else
      fi;
      is_sent = 0
    }
  END_PEER;
  check_headers();
  EACH_PEER
    atomic {
      await(packet_stamp[PACKET(r, p, 0)] == stamp);
      is_sent = ok && packet_data[PACKET(r, p, 0)] != 0
    };
    atomic {
      await(!is_sent || packet_stamp[PACKET(r, p, 1)] == stamp);
      is_wrong[r] = is_wrong[r] || (ok && is_sent && packet_data[PACKET(r, p, 1)] != call[r]);
      is_sent = 0
    }
  END_PEER
}

/* The other block needs this one's statistics, and must not succeed with wrong ones. */
inline in_one_fused_exchange() {
  by_packets();
  d_step {
    packet_stamp[PACKET(r, r, b)] = stamp;
    packet_data[PACKET(r, r, b)] = (ok -> call[r] : (WEAKEN == 12 -> 0 : NAN))
  };
  atomic {
    await(packet_stamp[PACKET(r, r, 1 - b)] == stamp);
    assert(!ok || packet_data[PACKET(r, r, 1 - b)] == call[r] || packet_data[PACKET(r, r, 1 - b)] == NAN)
  }
}

/* The sum waits for the second kernel where peers have pulled the last call's results. */
inline sum_then_norm() {
  by_packets();
  if
  :: ok ->
     staged[PLACE(r, r)] = RESULT_OF(1);
     d_step { assert(staged[PLACE(r, r)] == RESULT_OF(1)); staged[PLACE(r, r)] = 0 }
  :: !ok && WEAKEN == 14 -> staged[PLACE(r, r)] = NAN
  :: else
  fi
}

inline push(which_round) {
  EACH_PEER
    staged[PLACE(p, r)] = INPUT_OF(which_round)
  END_PEER
}

inline reduce_slice() {
  is_right = 1;
  EACH_PEER
    d_step {
      assert(succeeded[p] < call[r] && odd_call != call[r]);
      is_right = is_right && ((pushing >> p & 1) -> staged[PLACE(r, p)] == INPUT_OF(round)
                                                 : input[BLOCK(p)] == call[r]);
      if :: pushing >> p & 1 -> staged[PLACE(r, p)] = 0 :: else fi /* It spares the search states. */
    }
  END_PEER;
  for (p : 0 .. RANKS - 1) {
    d_step {
      assert(succeeded[p] < call[r]);
      if
      :: p != r && (pulling >> p & 1) -> staged[RESULTS(r, p)] = RESULT_OF(round) * is_right
      :: else -> output[BLOCK(p)] = output[BLOCK(p)] | is_right << r
      fi
    }
  };
  p = 0
}

inline pull() {
  EACH_PEER
    d_step {
      output[BLOCK(r)] = output[BLOCK(r)] | (staged[RESULTS(p, r)] == RESULT_OF(round)) << p;
      if :: RANKS == 2 -> staged[RESULTS(p, r)] = 0 :: else fi /* The same, for its only reader. */
    }
  END_PEER
}

inline in_two_shots() {
  /* The opening barrier is counted even if no rank needs it. A rank that pushes arrives at once. */
  atomic { if :: WEAKEN != 13 || (staging & PUSHES) -> next_barrier() :: else fi };
  if :: staging & PUSHES -> push(1); arrive() :: else fi;
  check_headers();
  atomic {
    pushing = pushing | (staging & PUSHES) << r;
    pulling = pulling | (staging & PULLS) / PULLS << r;
#if defined(REGISTERED) && WEAKEN != 11
    await(header_stamp[HEADER(r, r)] == stamp);
    pushing = pushing & ~(1 << r) | (header_staged[HEADER(r, r)] & PUSHES) << r
#endif
  };
  do
  :: ok && round < ((pushing | pulling) -> 2 : 1) ->
     round++;
     if :: (pushing >> r & 1) && (round > 1 || !(staging & PUSHES)) -> push(round) :: else fi;
     if
     :: (pushing && WEAKEN != 8) || (round > 1 && WEAKEN != 10) ->
        atomic { if :: round > 1 || (WEAKEN == 13 && !(staging & PUSHES)) -> next_barrier() :: else fi };
        if :: round > 1 || !(staging & PUSHES) -> arrive() :: else fi;
        await_arrivals()
     :: else
     fi;
     if
     :: ok ->
        reduce_slice();
        next_barrier();
        arrive();
        await_arrivals();
        if :: ok && (staging & PULLS) -> pull() :: else fi;
        d_step {
          is_wrong[r] = is_wrong[r] || (ok && output[BLOCK(r)] != EVERY_RANK);
          output[BLOCK(r)] = 0
        }
     :: else
     fi
  :: else -> break
  od
}

proctype block(byte r; byte b) {
  byte stamp, shape, barriers, p, staging, pushing, pulling, round;
  bit ok, is_right, is_sent;
end:
  do
  :: atomic {
       launched[BLOCK(r)] -> launched[BLOCK(r)] = 0;
       shape = kind[r];
       staging = stages[r];
#ifdef REGISTERED /* Rank 0's input, whose registration may come or go at any time. */
       if :: r == 0 -> staging = PUSHES :: skip fi;
#endif
       if
       :: WEAKEN == 1 -> counter[BLOCK(r)]++; stamp = counter[BLOCK(r)] % PERIOD
       :: else ->
          stamp = (counter[r * 2] / STEP + 1) % PERIOD;
          counter[r * 2] = counter[r * 2] + (b == 0 -> STEP + 1 - GRID(shape) : 1)
       fi;
       ok = !(PINNED -> error_on_device[r] : ERROR(r, 0)) || WEAKEN == 7
     };
     if
     :: ok ->
        if :: b == 0 -> open_call() :: else fi;
        if
        :: shape & TWO_SHOT -> in_two_shots()
        :: shape & TWO_STEPS -> in_two_steps()
        :: shape & ROUTES -> dispatch_by_packets()
        :: shape == (NORMS | WIDE) -> in_one_fused_exchange()
        :: shape == NORMS -> sum_then_norm()
        :: else -> by_packets()
        fi
     :: else
     fi;
     if
     :: !ok ->
        for (p : 0 .. RANKS * BOARDS - 1) {
          error[p] = error[p] || WEAKEN != 17 || p % BOARDS == b
        };
        atomic {
          error_on_device[r] = PINNED && WEAKEN != 16;
          has_failed[r] = 1;
          input[BLOCK(r)] = 0 /* NaN, in place. */
        }
     :: else
     fi;
     atomic {
       stamp = 0; shape = 0; p = 0; staging = 0; pushing = 0; pulling = 0; round = 0;
       ok = 0; is_right = 0;
       running[r]--;
       if
       :: running[r] == 0 -> end_call(); if :: call[r] < CALLS -> launch() :: else fi
       :: else
       fi
     }
  od
}

init {
  byte r;
  atomic {
    for (r : 0 .. RANKS - 1) {
      launch();
      run block(r, 0);
      run block(r, 1)
    }
  }
}
