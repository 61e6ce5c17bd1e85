/* The far ends of connections. compiler/peers.py says how the two ends of one find each other.
 *
 * The map PEERS leads from a socket to its name: the first sequence numbers that it has sent and received.
 * PEER_ENDS leads from such a name to the id of the socket's cgroup. The far end's name has the same two, swapped. */

#define FAR_NAME(name) ((name) << 32 | (name) >> 32)

#define NOTE_END(sk, first_sent, first_received, cgroup_id) do { \
    u64 name_ = (u64)(first_sent) << 32 | (u32)(first_received), value_ = (cgroup_id); \
    word = (sk); \
    if (!map_update(MAP(PEERS_MAP), &word, &name_, IF_NEW)) \
        map_update(MAP(PEER_ENDS_MAP), &name_, &value_, 0); \
} while (0)

/* An end's owner is kept for as long as its far end lasts, so each end removes the other's. */
#define FORGET_END(sk) do { \
    word = (sk); \
    u64 *found_ = map_lookup(MAP(PEERS_MAP), &word); \
    if (!found_) \
        break; \
    u64 name_ = *found_; \
    map_delete(MAP(PEERS_MAP), &word); \
    word = FAR_NAME(name_); \
    if (map_delete(MAP(PEER_ENDS_MAP), &word)) \
        map_delete(MAP(PEER_ENDS_MAP), &name_); \
} while (0)

/* The id of the cgroup at the far end of a TCP socket, or 0 if that is not on this host. */
#define FAR_CGROUP(sk) ({ \
    word = (sk); \
    u64 *found_ = map_lookup(MAP(PEERS_MAP), &word); \
    if (found_) { \
        word = FAR_NAME(*found_); \
        found_ = map_lookup(MAP(PEER_ENDS_MAP), &word); \
    } \
    SETTLE(found_ ? *found_ : 0); \
})

/* The address of the unit's name of a cgroup that has been named. For the id 0, that is empty. */
#define UNIT_OF(cgroup_id) ({ \
    word = (cgroup_id); \
    struct cgroup_names *names_ = map_lookup(MAP(CGROUPS_MAP), &word); \
    SETTLE(names_ ? PLAIN(names_->unit) : word ? 0 : PLAIN(&A->zero)); \
})
