"""What a user would write instead on a GPU: gather the pages with CuPy, then copy them over."""

from bench.compare.work import Case, Turns, Work, looped


def backup_restore(case: Case) -> Work | None:
    if case.device == "cpu":
        return None
    import cupy
    import cupyx

    cupy.cuda.Device(int(case.device.partition(":")[2] or 0)).use()
    layers, heads, dim = case.shape
    count = -(-case.tokens // case.page_size)
    pool = cupy.ones((2 * layers, case.pages, case.page_size * heads * dim), dtype=cupy.uint16)
    pages = cupy.random.permutation(case.pages)[:count]
    staged = cupy.empty((2 * layers, count, pool.shape[2]), dtype=cupy.uint16)
    host = cupyx.empty_pinned(staged.shape, dtype=staged.dtype)
    stream = cupy.cuda.get_current_stream()

    def loop(turns: Turns) -> None:
        for _ in turns:
            cupy.take(pool, pages, axis=1, out=staged)
            staged.get(stream=stream, out=host, blocking=False)
            staged.set(host, stream=stream)
            pool[:, pages] = staged
        stream.synchronize()

    return looped(loop)
