"""The same ceiling by the C library, one share for each thread. The faster of the two counts."""

import kvpool_floor
import torch

from bench.compare.work import Case, Turns, Work, looped


def host_hit(case: Case) -> Work | None:
    return backup_restore(case, both_ways=False)


copier_save = copier_mirror = copier_load = host_hit


def backup_restore(case: Case, *, both_ways: bool = True) -> Work | None:
    if case.device != "cpu":
        return None
    near, far = torch.ones(2, case.copied_bytes, dtype=torch.uint8)

    def loop(turns: Turns) -> None:
        for _ in turns:
            for to, source in ((near, far), (far, near))[: 1 + both_ways]:
                kvpool_floor.copy(
                    to.data_ptr(), source.data_ptr(), len(to), torch.get_num_threads()
                )

    return looped(loop)
