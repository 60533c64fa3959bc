from tokenmill.engine.lru import ENTRY_OVERHEAD_BYTES, LruCache


def test_lru_evicts_least_recently_used_by_size():
    cache = LruCache(3 * (1000 + ENTRY_OVERHEAD_BYTES))
    for key in "abc":
        cache.put(key, key.upper(), 1000)
    assert cache.get("a") == "A"
    cache.put("d", "D", 2000)
    assert list(map(cache.get, "abcd")) == ["A", None, None, "D"]
    assert cache.used_bytes == 3000 + 2 * ENTRY_OVERHEAD_BYTES


def test_lru_oversized_entry_evicts_only_its_old_value():
    cache = LruCache(10_000)
    cache.put("a", 1, 1000)
    cache.put("b", 2, 1000)
    cache.put("b", 3, 10_000)
    assert (cache.get("a"), cache.get("b"), cache.used_bytes) == (1, None, 1000 + ENTRY_OVERHEAD_BYTES)


def test_lru_bounds_empty_entries():
    cache = LruCache(10 * ENTRY_OVERHEAD_BYTES)
    for key in range(100):
        cache.put(key, None, 0)
    assert len(cache) == 10


def test_lru_max_entries():
    cache = LruCache(1 << 20, max_entries=2)
    for key in "abc":
        cache.put(key, key.upper(), 1)
    assert list(map(cache.get, "abc")) == [None, "B", "C"]
