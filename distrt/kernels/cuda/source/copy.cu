// Strided copies and casts from T to U.

KERNEL copy(Walk walk, U* target, const T* source, i64 accumulate) {
    Place place = own_place(walk);
    if (!place.count) return;
    Chunk chunk = load(source, walk, place, 1);
    if (accumulate) {
        Chunk before = load(target, walk, place, 0);
        EACH(i) chunk[i] += before[i];
    }
    store(target, walk, place, chunk);
}
