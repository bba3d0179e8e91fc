/* Every collective is a series of rounds. In a round a rank fills its slot, rings its bell, waits
 * for everyone else's, and then works on their slots. Rounds alternate between two slots: a rank
 * that has heard every bell of round r + 1 knows that all are done with round r, and may refill.
 *
 * A reduction always combines ranks 0, 1, 2, ... in that order, whichever rank computes it. That is
 * what makes results identical across ranks, runs and message sizes. */
#include "collectives.h"

#include <stdlib.h>
#include <string.h>

/* Up to this size, a one-shot all-reduce is faster than a reduce-scatter and an all-gather. */
enum { ONE_ROUND_BYTES = 16 * 1024 };

#define TRY(step)                                                                                  \
    do {                                                                                           \
        outcome result = (step);                                                                   \
        if (result != DONE) return result;                                                         \
    } while (0)

#define EACH_PEER(peer, ch)                                                                        \
    for (int peer = ((ch)->rank + 1) % (ch)->size; peer != (ch)->rank; peer = (peer + 1) % (ch)->size)

/* Return the slot that this rank fills for the coming round. */
static char *next_slot(const channel *ch) {
    return ch->stations[ch->rank].slots[(ch->round + 1) % 2];
}

/* Return what `rank` published in the round that has just ended. */
static char *slot_of(const channel *ch, int rank) { return ch->stations[rank].slots[ch->round % 2]; }

/* A slot that holds different data for each rank is split into pieces of this size. */
static size_t piece_bytes(const channel *ch) {
    return SLOT_BYTES / (size_t)ch->size / CACHE_LINE * CACHE_LINE;
}

/* Return up to `limit` bytes of `whole`, from `offset` on. */
static span part(span whole, size_t offset, size_t limit) {
    if (offset >= whole.bytes) return (span){whole.start, 0};
    return (span){whole.start + offset, min_size(whole.bytes - offset, limit)};
}

/* Return the shard of rank `owner` when `whole` is divided among the ranks. */
static span share(const channel *ch, span whole, int owner) {
    size_t lines = (whole.bytes + CACHE_LINE - 1) / CACHE_LINE, size = (size_t)ch->size;
    size_t each = (lines + size - 1) / size * CACHE_LINE;
    return part(whole, (size_t)owner * each, each);
}

static void copy_out(char *to, span from) {
    if (from.bytes) memcpy(to, from.start, from.bytes);
}

static void copy_in(span to, const char *from) {
    if (to.bytes && to.start != from) memmove(to.start, from, to.bytes);
}

static size_t longest(const span *spans, int count) {
    size_t bytes = 0;
    for (int i = 0; i < count; i++) bytes = spans[i].bytes > bytes ? spans[i].bytes : bytes;
    return bytes;
}

/* End a round. A call's first round also compares the ranks' claims, and agrees on `longest`. */
static outcome meet(call *c, bool first) {
    channel *ch = c->channel;
    uint32_t before = ch->round++;
    station *mine = &ch->stations[ch->rank];
    if (first) mine->claims[ch->round % 2] = c->claim;
    bell_ring(&mine->rounds);

    EACH_PEER(peer, ch) {
        for (int naps = 0; !bell_await(&ch->stations[peer].rounds, before, c->style); naps++)
            if (!c->keep_waiting(c, naps)) return ABANDONED;
    }
    if (!first) return DONE;

    uint64_t balance = c->claim.balance;
    EACH_PEER(peer, ch) {
        claim theirs = ch->stations[peer].claims[ch->round % 2];
        if (theirs.signature != c->claim.signature) return MISMATCHED;
        if (theirs.longest > c->claim.longest) c->claim.longest = theirs.longest;
        balance += theirs.balance;
    }
    return balance ? MISMATCHED : DONE;
}

/* Inputs and outputs advance together, so an output may start where an input does. Any other
 * overlap would overwrite data not yet sent: such inputs are moved to `*spare`, for the caller to
 * free. */
static outcome unalias(span *inputs, int input_count, const span *outputs, int output_count,
                       char **spare) {
    bool clash = false;
    size_t total = 0;
    for (int i = 0; i < input_count; i++) {
        uintptr_t in = (uintptr_t)inputs[i].start;
        total += inputs[i].bytes;
        for (int j = 0; j < output_count && inputs[i].bytes; j++) {
            uintptr_t out = (uintptr_t)outputs[j].start;
            clash |= in != out && in < out + outputs[j].bytes && out < in + inputs[i].bytes;
        }
    }
    char *next = *spare = clash ? malloc(total) : NULL;
    if (clash && !next) return OUT_OF_MEMORY;
    for (int i = 0; clash && i < input_count; next += inputs[i++].bytes) {
        copy_out(next, inputs[i]);
        inputs[i].start = next;
    }
    return DONE;
}

static void release(char **spare) { free(*spare); }
#define SPARE __attribute__((cleanup(release)))

outcome barrier(call *c) { return meet(c, true); }

outcome all_gather(call *c, span mine, span *theirs) {
    channel *ch = c->channel;
    /* With one reader a shared slot saves no copy, and `exchange` is kinder to the caches. */
    if (ch->size == 2) return exchange(c, (span[]){mine, mine}, theirs);
    SPARE char *spare;
    TRY(unalias(&mine, 1, theirs, ch->size, &spare));
    c->claim.longest = mine.bytes;
    for (size_t at = 0; at == 0 || at < c->claim.longest; at += SLOT_BYTES) {
        span sent = part(mine, at, SLOT_BYTES);
        copy_out(next_slot(ch), sent);
        TRY(meet(c, at == 0));
        copy_in(part(theirs[ch->rank], at, sent.bytes), sent.start);
        EACH_PEER(peer, ch) copy_in(part(theirs[peer], at, SLOT_BYTES), slot_of(ch, peer));
    }
    return DONE;
}

/* Locate the piece from `sender` to `receiver` in `round`, which is the call's `nth`.
 *
 * The two swap places each time a slot comes round again, so that a rank writes to the cache lines
 * that it last read, and need not fetch them back from the other core. */
static char *piece_at(const channel *ch, uint32_t round, size_t nth, int sender, int receiver) {
    bool swapped = nth / 2 % 2;
    char *slot = ch->stations[swapped ? receiver : sender].slots[round % 2];
    return slot + (size_t)(swapped ? sender : receiver) * piece_bytes(ch);
}

static void publish_pieces(const channel *ch, const span *sends, size_t nth) {
    size_t piece = piece_bytes(ch);
    EACH_PEER(peer, ch)
        copy_out(piece_at(ch, ch->round + 1, nth, ch->rank, peer), part(sends[peer], nth * piece, piece));
}

/* Return what `peer` published for this rank in the round that has just ended. */
static char *piece_from(const channel *ch, int peer, size_t nth) {
    return piece_at(ch, ch->round, nth, peer, ch->rank);
}

outcome exchange(call *c, span *sends, span *receives) {
    channel *ch = c->channel;
    size_t piece = piece_bytes(ch);
    SPARE char *spare;
    TRY(unalias(sends, ch->size, receives, ch->size, &spare));
    c->claim.longest = longest(sends, ch->size);
    for (size_t at = 0; at == 0 || at < c->claim.longest; at += piece) {
        publish_pieces(ch, sends, at / piece);
        TRY(meet(c, at == 0));
        span kept = part(sends[ch->rank], at, piece);
        copy_in(part(receives[ch->rank], at, kept.bytes), kept.start);
        EACH_PEER(peer, ch) copy_in(part(receives[peer], at, piece), piece_from(ch, peer, at / piece));
    }
    return DONE;
}

outcome reduce_scatter(call *c, reduction how, span *inputs, span output) {
    channel *ch = c->channel;
    size_t piece = piece_bytes(ch);
    char *sources[MAX_RANKS];
    SPARE char *spare;
    TRY(unalias(inputs, ch->size, &output, 1, &spare));
    c->claim.longest = longest(inputs, ch->size);
    for (size_t at = 0; at == 0 || at < c->claim.longest; at += piece) {
        publish_pieces(ch, inputs, at / piece);
        TRY(meet(c, at == 0));
        span own = part(inputs[ch->rank], at, piece), target = part(output, at, own.bytes);
        sources[ch->rank] = own.start;
        EACH_PEER(peer, ch) sources[peer] = piece_from(ch, peer, at / piece);
        reduce(how, sources, ch->size, &target.start, 1, target.bytes);
    }
    return DONE;
}

static outcome all_reduce_in_one_round(call *c, reduction how, span data) {
    channel *ch = c->channel;
    char *sources[MAX_RANKS];
    copy_out(next_slot(ch), data);
    TRY(meet(c, true));
    sources[ch->rank] = data.start;
    EACH_PEER(peer, ch) sources[peer] = slot_of(ch, peer);
    reduce(how, sources, ch->size, &data.start, 1, data.bytes);
    return DONE;
}

/* Each rank reduces its share of a chunk and writes the result over the pieces that it read, where
 * their owners collect it a round later and put the next chunk. So every cache line that crosses
 * between cores carries data, in both directions. */
outcome all_reduce(call *c, reduction how, span data) {
    channel *ch = c->channel;
    if (ch->size == 1) return meet(c, true);
    if (data.bytes <= ONE_ROUND_BYTES) return all_reduce_in_one_round(c, how, data);

    size_t piece = piece_bytes(ch), chunk = piece * (size_t)ch->size;
    char *copies[MAX_RANKS];
    for (size_t at = 0; at < data.bytes + chunk; at += chunk) {
        span current = part(data, at, chunk);
        EACH_PEER(peer, ch) copy_out(next_slot(ch) + (size_t)peer * piece, share(ch, current, peer));
        TRY(meet(c, at == 0));

        span own = share(ch, current, ch->rank);
        copies[ch->rank] = own.start;
        EACH_PEER(peer, ch) copies[peer] = slot_of(ch, peer) + (size_t)ch->rank * piece;
        reduce(how, copies, ch->size, copies, ch->size, own.bytes);

        if (at == 0) continue;
        span previous = part(data, at - chunk, chunk);
        EACH_PEER(peer, ch) copy_in(share(ch, previous, peer), next_slot(ch) + (size_t)peer * piece);
    }
    return DONE;
}

outcome all_reduce_mapped(call *c, reduction how, const span *copies) {
    channel *ch = c->channel;
    char *shares[MAX_RANKS];
    TRY(meet(c, true));
    for (int rank = 0; rank < ch->size; rank++) shares[rank] = share(ch, copies[rank], ch->rank).start;
    reduce(how, shares, ch->size, shares, ch->size, share(ch, copies[0], ch->rank).bytes);
    return meet(c, false);
}
